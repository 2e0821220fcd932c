preload_sources = files('daemon.cpp', 'files.cpp', 'interfaces.cpp', 'node.cpp', 'node_link.cpp',
    'redirect.cpp')

shared_library('uroce-preload', preload_sources,
    dependencies: [abi, wire, dependency('dl')],
    include_directories: '..',
    gnu_symbol_visibility: 'inlineshidden',
    link_args: '-Wl,--exclude-libs,ALL',
    install: true,
    install_dir: 'lib/uroce',
)
