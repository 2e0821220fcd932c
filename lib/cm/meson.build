cm = declare_dependency(
    link_with: static_library('cm', 'ib_cm.cpp', 'ib_cm_events.cpp', 'mad.cpp', dependencies: wire),
    dependencies: wire,
)
