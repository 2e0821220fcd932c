dma = declare_dependency(
    link_with: static_library('dma', 'helper.cpp', 'mapped_file.cpp', 'pin.cpp', 'pin_table.cpp',
        'process_memory.cpp', 'queue.cpp', 'userfaults.cpp',
        dependencies: abi, gnu_symbol_visibility: 'hidden'),
    dependencies: abi,
)
