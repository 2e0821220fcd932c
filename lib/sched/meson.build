# A library of its own, so that the shims don't bring its file streams into every program.
sched_cpus = declare_dependency(
    link_with: static_library('sched-cpus', 'cpus.cpp', dependencies: base),
    dependencies: base,
)
