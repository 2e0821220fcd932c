test('worker', executable('worker-test', 'capture_test.cpp', 'impairments_test.cpp', 'worker_test.cpp',
    dependencies: [testing, rig, worker, dpdk], override_options: test_options))
