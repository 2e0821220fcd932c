executable('verbs-check', 'verbs_check/main.cpp', dependencies: [base, ibverbs, threads])
executable('verbs-timing', 'verbs_timing.cpp', dependencies: [base, ibverbs])
executable('address-probe', 'address_probe.cpp', dependencies: [wire, dv])

mpi = dependency('ompi-c', include_type: 'system')
executable('mpi-allreduce', 'mpi_allreduce.cpp', dependencies: mpi)
executable('mpi-rate', 'mpi_rate.cpp', dependencies: mpi)

rdmacm = dependency('librdmacm')
executable('cm-check', 'cm_check.cpp', dependencies: [base, ibverbs, rdmacm, threads])
executable('cm-cycle', 'cm_cycle.cpp', dependencies: [base, ibverbs, rdmacm])
