benchmark('parts', executable('parts-bench', 'parts_bench.cpp',
    dependencies: [wire, abi, dependency('benchmark')]))
