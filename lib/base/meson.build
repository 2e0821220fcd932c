base = declare_dependency(include_directories: '..', dependencies: [fmt, threads])
