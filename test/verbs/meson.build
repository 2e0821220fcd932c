test('verbs', executable('verbs-test', 'memory_test.cpp', 'rings_test.cpp', 'reply_page_test.cpp',
    'threads_test.cpp', '../../drivers/verbs/mappings.cpp', '../../drivers/verbs/registrations.cpp',
    dependencies: [testing, rig], include_directories: '../../drivers',
    override_options: test_options))
