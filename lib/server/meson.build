server_needs = [objects, cm]
server = declare_dependency(
    link_with: static_library('server',
        'cm_pipes.cpp',
        'cm_service.cpp',
        'descendants.cpp',
        'dispatch.cpp',
        'management_commands.cpp',
        'memory_commands.cpp',
        'qp_commands.cpp',
        'queue_commands.cpp',
        'server.cpp',
        'session.cpp',
        'status.cpp',
        'sysfs.cpp',
        dependencies: [server_needs, json],
    ),
    dependencies: server_needs,
)
