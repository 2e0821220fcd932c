daemon = executable('dpdk-uroce', 'attachments.cpp', 'main.cpp', 'options.cpp', 'telemetry.cpp',
    dependencies: [control, fabric, net, cli11],
    install: true,
    install_dir: 'bin',
)
