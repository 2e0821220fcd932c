libnl = dependency('libnl-route-3.0', include_type: 'system')

net = declare_dependency(
    link_with: static_library('net', 'host.cpp', 'netlink.cpp', 'switch.cpp',
        include_directories: '..', dependencies: [wire, dpdk, libnl]),
    include_directories: '..',
    dependencies: [wire, dpdk],
)
