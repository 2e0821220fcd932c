addressing = declare_dependency(dependencies: wire)
