configure_file(output: 'dpdk_paths.hpp', configuration: {
    'UROCE_DPDK_DRIVERS': cpp.get_define('RTE_EAL_PMD_PATH',
        prefix: '#include <rte_build_config.h>', dependencies: dpdk),
})

launcher = executable('uroce',
    'capture.cpp',
    'display.cpp',
    'doctor.cpp',
    'doctor_machine.cpp',
    'environment.cpp',
    'exec.cpp',
    'inheritance.cpp',
    'installation.cpp',
    'launch.cpp',
    'main.cpp',
    'manage.cpp',
    'program.cpp',
    'run.cpp',
    'status.cpp',
    'supervise.cpp',
    'top.cpp',
    dependencies: [abi, config, sched_cpus, cli11, json],
    link_args: own_cpp_library,
    install: true,
    install_dir: 'bin',
)

executable('uroce-peer', 'peer.cpp', 'display.cpp', 'environment.cpp', 'manage.cpp', 'status.cpp',
    dependencies: [abi, client, config, json],
    link_args: own_cpp_library,
    install: true,
    install_dir: 'lib/uroce',
)

install_symlink('liburoce-verbs.so', pointing_to: 'libibverbs.so.1', install_dir: 'lib/uroce')
