cm_sources = files(
    'endpoint.cpp', 'events.cpp', 'ib_cm.cpp', 'ib_cm_events.cpp', 'id.cpp', 'mad.cpp',
    'manager.cpp', 'manager_addresses.cpp', 'manager_connections.cpp', 'manager_notices.cpp',
    'ports.cpp', 'sources.cpp',
)
cm_needs = [wire, abi, addressing]
cm = declare_dependency(
    link_with: static_library('cm', cm_sources, dependencies: cm_needs),
    dependencies: cm_needs,
)
