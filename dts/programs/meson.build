executable('verbs-check', 'verbs_check/main.cpp', dependencies: [base, ibverbs, threads])
executable('verbs-mistakes', 'verbs_mistakes.cpp', dependencies: [base, ibverbs],
    override_options: test_options)
executable('verbs-timing', 'verbs_timing.cpp', dependencies: [base, ibverbs])
executable('placement-check', 'placement_check.cpp', dependencies: [base, ibverbs],
    override_options: 'optimization=1')
executable('address-probe', 'address_probe.cpp', dependencies: [wire, dv])

executable('verbs-features',
    'verbs_features/device.cpp',
    'verbs_features/main.cpp',
    'verbs_features/memory.cpp',
    'verbs_features/posting.cpp',
    'verbs_features/queues.cpp',
    get_option('b_sanitize') == 'none' ? [] : 'sanitizer_start.cpp',
    dependencies: [base, ibverbs, threads, dependency('dl')],
    override_options: ['optimization=0'],
)
foreach name, sanitizer : {'verbs-processes': [], 'verbs-processes-asan': ['-fsanitize=address']}
    executable(name, 'verbs_features/processes.cpp',
        dependencies: [base, ibverbs, threads],
        cpp_args: sanitizer,
        link_args: sanitizer,
        override_options: ['optimization=0', 'b_sanitize=none'],
    )
endforeach
executable('verbs-stress', 'verbs_stress.cpp',
    get_option('b_sanitize') == 'none' ? [] : 'sanitizer_start.cpp',
    dependencies: [base, ibverbs, dependency('dl')],
    override_options: ['optimization=1', 'unity=off'],
)
executable('guest-check',
    'guest_check/copies.cpp',
    'guest_check/costs.cpp',
    'guest_check/kept_memory.cpp',
    'guest_check/lifetimes.cpp',
    'guest_check/lost_memory.cpp',
    'guest_check/main.cpp',
    'guest_check/polling.cpp',
    'guest_check/process_life.cpp',
    'guest_check/shared_memory.cpp',
    'guest_check/stopped_threads.cpp',
    dependencies: [base, ibverbs, dependency('dl')],
    override_options: test_options,
)
executable('own-allocator', 'own_allocator.cpp', dependencies: ibverbs,
    override_options: ['optimization=0', 'b_sanitize=none'])

mpi = dependency('ompi-c', include_type: 'system')
executable('mpi-allreduce', 'mpi_allreduce.cpp', dependencies: mpi)
executable('mpi-buffers', 'mpi_buffers.cpp', dependencies: mpi)
executable('mpi-rate', 'mpi_rate.cpp', dependencies: mpi)
executable('fabric-cache', 'fabric_cache.cpp', link_args: '-Wl,--no-as-needed,-lc',
    dependencies: [base, dependency('libfabric')], override_options: test_options)

rdmacm = dependency('librdmacm')
executable('cm-check', 'cm_check.cpp', dependencies: [base, ibverbs, rdmacm, threads])
executable('preload-check', 'preload_check.cpp', dependencies: [base, threads])
executable('cm-cycle', 'cm_cycle.cpp', dependencies: [base, ibverbs, rdmacm])
executable('trust-check', 'trust_check/main.cpp', dependencies: [abi, ibverbs, rdmacm, threads],
    override_options: 'optimization=1')
executable('deny-calls', 'deny_calls.cpp',
    override_options: ['optimization=0', 'b_sanitize=none'])
shared_module('no-worker-memory', 'no_worker_memory.cpp', name_prefix: '')
shared_module('many-cpus', 'many_cpus.cpp', name_prefix: '', override_options: 'b_sanitize=none')
shared_module('few-mbufs', 'few_mbufs.cpp', name_prefix: '', dependencies: dependency('dl'))
shared_module('more-cpus', 'more_cpus.cpp', name_prefix: '', dependencies: dependency('dl'))
