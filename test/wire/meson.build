test('wire', executable('wire-test', 'wire_test.cpp', dependencies: [testing, rig],
    override_options: test_options))
