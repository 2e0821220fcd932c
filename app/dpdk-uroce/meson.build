daemon = executable('dpdk-uroce', 'attachments.cpp', 'main.cpp', 'options.cpp', 'telemetry.cpp',
    dependencies: [server, fabric, sched_cpus, net, cli11],
    install: true,
    install_dir: 'bin',
)
