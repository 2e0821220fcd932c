test('dma', executable('dma-test', 'helper_test.cpp', 'memory_test.cpp', 'pin_test.cpp',
    dependencies: [testing, rig], override_options: test_options))
