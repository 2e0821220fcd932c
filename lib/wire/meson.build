wire = declare_dependency(
    link_with: static_library('wire', 'address.cpp', 'build.cpp', 'icrc.cpp', 'parse.cpp',
        dependencies: [base, isal], gnu_symbol_visibility: 'hidden'),
    dependencies: base,
)
