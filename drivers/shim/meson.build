# The shims are loaded into every program, which may bring a newer C++ library than the system's.
# So they carry their own, hidden.
shim = declare_dependency(
    link_whole: static_library('shim', 'environment.cpp', 'format.cpp', dependencies: base,
        gnu_symbol_visibility: 'inlineshidden'),
    link_args: ['-static-libstdc++', '-Wl,--exclude-libs,ALL', '-Wl,--gc-sections'],
    dependencies: [abi, wire],
)
