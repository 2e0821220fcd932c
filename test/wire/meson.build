test('wire', executable('wire-test', 'wire_test.cpp', dependencies: [testing, rig, isal],
    override_options: test_options))
