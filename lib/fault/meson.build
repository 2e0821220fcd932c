fault = declare_dependency(
    link_with: static_library('fault', 'injector.cpp', 'rule.cpp', dependencies: [wire, abi]),
    dependencies: [wire, abi],
)
