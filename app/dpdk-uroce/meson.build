daemon = executable('dpdk-uroce', 'attachments.cpp', 'main.cpp', 'options.cpp', 'telemetry.cpp',
    dependencies: [server, fabric, sched_cpus, net, cli11],
    link_args: own_cpp_library,
    install: true,
    install_dir: 'bin',
)
