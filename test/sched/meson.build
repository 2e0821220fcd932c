test('cpus', executable('cpus-test', 'cpus_test.cpp',
    dependencies: [testing, sched_cpus], override_options: test_options))
