simulation = static_library('simulation', 'simulation.cpp', dependencies: rig,
    override_options: 'optimization=1')
test('transport',
    executable('transport-test', 'errors_test.cpp', 'services_test.cpp', 'simulation_test.cpp',
        link_with: simulation, dependencies: [testing, rig], override_options: test_options),
    timeout: 300)
