test('fault', executable('fault-test', 'fault_test.cpp',
    dependencies: [testing, fault], override_options: test_options))
