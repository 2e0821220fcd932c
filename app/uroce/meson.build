configure_file(output: 'dpdk_paths.hpp', configuration: {
    'UROCE_DPDK_DRIVERS': cpp.get_define('RTE_EAL_PMD_PATH',
        prefix: '#include <rte_build_config.h>', dependencies: dpdk),
})

launcher = executable('uroce',
    'capture.cpp',
    'doctor.cpp',
    'doctor_machine.cpp',
    'environment.cpp',
    'exec.cpp',
    'installation.cpp',
    'launch.cpp',
    'main.cpp',
    'manage.cpp',
    'program.cpp',
    'run.cpp',
    'status.cpp',
    'supervise.cpp',
    dependencies: [abi, config, cli11, json],
    install: true,
    install_dir: 'bin',
)

install_symlink('liburoce-verbs.so', pointing_to: 'libibverbs.so.1', install_dir: 'lib/uroce')
