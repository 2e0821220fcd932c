test('addressing', executable('addressing-test', 'protocols_test.cpp', 'tables_test.cpp',
    dependencies: [testing, addressing], override_options: test_options))
