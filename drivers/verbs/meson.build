# Ours needs the stock library under another name. This stub only gives the linker that name.
stock_alias = shared_library('ibverbs-stock', 'stock_alias.cpp', soversion: '1')
install_symlink('libibverbs-stock.so.1',
    pointing_to: ibverbs.get_variable('libdir') / 'libibverbs.so.1',
    install_dir: 'lib/uroce',
)

shared_library('ibverbs',
    'address_handles.cpp',
    'buffers.cpp',
    'change.cpp',
    'connection.cpp',
    'context.cpp',
    'cq.cpp',
    'cq_extended.cpp',
    'devices.cpp',
    'domains.cpp',
    'dv.cpp',
    'events.cpp',
    'freeing.cpp',
    'mappings.cpp',
    'memory.cpp',
    'post.cpp',
    'post_extended.cpp',
    'process.cpp',
    'qp.cpp',
    'queries.cpp',
    'registrations.cpp',
    'srq.cpp',
    'unmapping.cpp',
    'unsupported.cpp',
    'waiting.cpp',
    soversion: '1',
    dependencies: [shim, dependency('dl')],
    include_directories: ['..', 'include'],
    gnu_symbol_visibility: 'inlineshidden',
    link_depends: ['version.map', stock_alias],
    link_args: [
        '-Wl,-z,initfirst',  # see the constructors
        '-Wl,-z,now',  # lazy binding takes kilobytes of the caller's stack
        '-Wl,--version-script=' + meson.current_source_dir() / 'version.map',
        '-Wl,--push-state,--no-as-needed,@0@,--pop-state'.format(stock_alias.full_path()),
    ],
    install: true,
    install_dir: 'lib/uroce',
    install_rpath: '$ORIGIN',
)

dv = declare_dependency(include_directories: 'include', dependencies: ibverbs)
install_headers('include/uroce/dv.h', subdir: 'uroce')
