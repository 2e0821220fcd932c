memory = declare_dependency(
    link_with: static_library('memory', 'denials.cpp', 'dma.cpp', 'keys.cpp', 'mapped_file.cpp',
        'pin.cpp', 'pin_table.cpp', 'process_memory.cpp', 'userfaults.cpp',
        dependencies: abi, gnu_symbol_visibility: 'hidden'),
    dependencies: abi,
)
