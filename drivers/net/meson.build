libnl = dependency('libnl-route-3.0', include_type: 'system')
libpcap = dependency('libpcap', include_type: 'system')

net_sources = files(
    'ethdev.cpp', 'ethdev_connection.cpp', 'ethdev_handle.cpp', 'ethdev_setup.cpp',
    'ethdev_traits.cpp', 'host.cpp', 'interface.cpp', 'kernel_device.cpp', 'netlink.cpp',
    'packet_queue.cpp', 'socket_filter.cpp',
)
net = declare_dependency(
    link_with: static_library('net', net_sources,
        include_directories: '..', dependencies: [addressing, dpdk, libnl, libpcap]),
    include_directories: '..',
    dependencies: [addressing, dpdk],
)
