addressing = declare_dependency(
    link_with: static_library('addressing',
        'arp.cpp', 'datagram.cpp', 'gid_table.cpp', 'group_messages.cpp', 'groups.cpp', 'hops.cpp',
        'ip.cpp', 'neighbor_discovery.cpp', 'neighbors.cpp', 'ping.cpp', 'receive_filter.cpp',
        'routes.cpp', 'settings.cpp', 'stack.cpp',
        dependencies: wire),
    dependencies: wire,
)
