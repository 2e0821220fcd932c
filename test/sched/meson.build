test('sched', executable('sched-test', 'cpus_test.cpp', 'policies_test.cpp',
    dependencies: [testing, sched_cpus], override_options: test_options))
