fabric = declare_dependency(
    link_with: static_library('fabric', 'switch.cpp', dependencies: [worker, dpdk]),
    dependencies: worker,
)
