simulation = static_library('simulation', 'simulation.cpp', dependencies: rig,
    include_directories: '../../drivers', override_options: 'optimization=1')

# The incast takes half a minute under a sanitizer, and reaches no code that the rest does not.
test('transport',
    executable('transport-test', 'errors_test.cpp', 'placement_test.cpp', 'pressure_test.cpp',
        'services_test.cpp', 'simulation_test.cpp',
        link_with: simulation, dependencies: [testing, rig],
        include_directories: '../../drivers', override_options: test_options),
    args: get_option('b_sanitize') == 'none' ? [] : ['~[incast]'],
    timeout: 300)
