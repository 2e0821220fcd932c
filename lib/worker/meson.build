worker = declare_dependency(
    link_with: static_library('worker',
        'capture.cpp', 'drops.cpp', 'frames.cpp', 'impairments.cpp', 'device_queue.cpp',
        'device_queue_receive.cpp',
        'worker.cpp', 'worker_turn.cpp',
        dependencies: [transport, addressing, fault, dpdk]),
    dependencies: [transport, addressing, fault, dpdk.partial_dependency(link_args: true, links: true)],
)
