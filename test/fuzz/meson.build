fuzz_rig = declare_dependency(
    link_with: static_library('fuzz-rig', '../support/rig.cpp', include_directories: '..',
        dependencies: transport),
    include_directories: '..',
    dependencies: transport,
)

fuzz_targets = {
    'frames': fuzz_rig,
    'transport': fuzz_rig,
    'cm': cm,
    'neighbors': addressing,
    'commands': [server, dpdk, threads],
}
foreach name, needs : fuzz_targets
    executable('fuzz-' + name, name + '.cpp', dependencies: needs, link_args: '-fsanitize=fuzzer')
endforeach
