test('net', executable('net-test', 'ports_test.cpp',
    dependencies: [testing, fabric, net, cpp.find_library('rte_net_ring')], override_options: test_options))
