config = declare_dependency(
    link_with: static_library('config',
        'buffers.cpp', 'load.cpp', 'nesting.cpp', 'table.cpp', 'values.cpp',
        dependencies: [addressing, fault, toml]),
    dependencies: [addressing, fault],
)
