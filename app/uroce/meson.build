executable('uroce',
    'capture.cpp',
    'environment.cpp',
    'installation.cpp',
    'launch.cpp',
    'main.cpp',
    'manage.cpp',
    'run.cpp',
    'status.cpp',
    'supervise.cpp',
    dependencies: [abi, config, cli11, json],
    install: true,
    install_dir: 'bin',
)

install_symlink('liburoce-verbs.so', pointing_to: 'libibverbs.so.1', install_dir: 'lib/uroce')
