config = declare_dependency(
    link_with: static_library('config', 'load.cpp', 'nesting.cpp', 'table.cpp', 'text.cpp',
        dependencies: [addressing, fault, toml]),
    dependencies: [addressing, fault],
)
