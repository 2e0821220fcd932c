project('uroce', 'cpp',
    version: '0.1.0',
    license: 'BSD-3-Clause',
    meson_version: '>= 1.0',
    default_options: ['cpp_std=c++20', 'buildtype=release', 'warning_level=2'],
)

cpp = meson.get_compiler('cpp')
add_project_arguments(
    '-DUROCE_VERSION="@0@"'.format(meson.project_version()),
    '-Wno-missing-field-initializers',
    language: 'cpp',
)
if get_option('fuzz')
    add_project_arguments('-fsanitize=fuzzer-no-link', '-fno-sanitize-recover=all', language: 'cpp')
endif

threads = dependency('threads')
fmt = dependency('fmt')
isal = dependency('libisal')
toml = dependency('tomlplusplus')
cli11 = dependency('CLI11')
json = dependency('nlohmann_json')
dpdk = dependency('libdpdk', include_type: 'system')
ibverbs = dependency('libibverbs')

# Each folder may use only those before it.
subdir('lib/base')
subdir('lib/wire')
subdir('lib/abi')
subdir('lib/addressing')
subdir('lib/fault')
subdir('lib/config')
subdir('lib/memory')
subdir('lib/transport')
subdir('lib/cm')
subdir('lib/worker')
subdir('lib/control')
subdir('drivers')
subdir('app/dpdk-uroce')
subdir('app/uroce')

if get_option('fuzz')
    subdir('test/fuzz')
endif
if get_option('tests')
    subdir('test')
    subdir('dts/programs')
endif
