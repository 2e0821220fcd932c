test('config', executable('config-test', 'config_test.cpp',
    dependencies: [testing, config], override_options: test_options))
