# In separate objects, so that the shims don't load ISA-L into every program.
wire = declare_dependency(
    link_with: static_library('wire', 'address.cpp', 'build.cpp', 'icrc.cpp', 'icrc_vector.cpp',
        'parse.cpp', dependencies: [base, isal], gnu_symbol_visibility: 'hidden',
        override_options: ['unity=off']),
    dependencies: base,
)
