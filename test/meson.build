catch2 = dependency('catch2')
rapidcheck = cpp.find_library('rapidcheck')

# Tests compile faster without optimisation, and the libraries under test keep theirs.
test_options = ['optimization=0']
testing = declare_dependency(
    link_with: static_library('test-main', 'support/main.cpp', dependencies: catch2,
        override_options: test_options),
    include_directories: '.',
    compile_args: '-DUROCE_TEST_DATA="@0@"'.format(meson.current_source_dir() / 'data'),
    dependencies: [catch2, rapidcheck, wire],
)

# The simulations spend much of their time here.
rig = declare_dependency(
    link_with: static_library('rig', 'support/rig.cpp', dependencies: transport,
        override_options: 'optimization=1'),
    include_directories: '.',
    dependencies: transport,
)

subdir('sched')
subdir('wire')
subdir('addressing')
subdir('fault')
subdir('config')
subdir('dma')
subdir('transport')
subdir('cm')
subdir('worker')
subdir('objects')
subdir('net')
subdir('verbs')
subdir('bench')
