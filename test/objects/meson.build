test('objects', executable('objects-test', 'context_test.cpp', 'events_test.cpp', 'sizes_test.cpp',
    dependencies: [testing, objects, fabric, dpdk], override_options: test_options))
