simulation = static_library('simulation', 'simulation.cpp', dependencies: rig,
    override_options: 'optimization=1')
