preload_sources = files('daemon.cpp', 'files.cpp', 'interfaces.cpp', 'node.cpp', 'node_link.cpp',
    'node_wait.cpp', 'redirect.cpp')

shared_library('uroce-preload', preload_sources,
    dependencies: [shim, dependency('dl')],
    include_directories: '..',
    gnu_symbol_visibility: 'inlineshidden',
    link_depends: 'version.map',
    link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'version.map',
    install: true,
    install_dir: 'lib/uroce',
)
