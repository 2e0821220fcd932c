test('cm', executable('cm-test', 'mad_test.cpp', 'manager_test.cpp',
    dependencies: [testing, cm], override_options: test_options))
