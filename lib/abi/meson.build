# Only its header, through which the shims tell valgrind what the NIC has written.
valgrind = dependency('valgrind').partial_dependency(compile_args: true)
abi_needs = [base, valgrind, ibverbs.partial_dependency(compile_args: true)]
abi = declare_dependency(
    link_with: static_library('abi', 'environment.cpp', 'socket.cpp', dependencies: abi_needs,
        gnu_symbol_visibility: 'hidden'),
    dependencies: abi_needs,
)
