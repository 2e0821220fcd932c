memory = declare_dependency(
    link_with: static_library('memory', 'denials.cpp', 'dma.cpp', 'keys.cpp', 'process_memory.cpp',
        dependencies: abi),
    dependencies: abi,
)
