project('uroce', 'cpp',
    version: '0.1.0',
    license: 'BSD-3-Clause',
    meson_version: '>= 1.0',
    # One translation unit for each target builds much faster, and inlines the data path.
    default_options: ['buildtype=release', 'warning_level=2', 'unity=on', 'unity_size=1000'],
)

cpp = meson.get_compiler('cpp')
if not cpp.version().version_compare(cpp.get_id() == 'clang' ? '>=22' : '>=16')
    error('uroce needs GCC 16 or Clang 22, and this is @0@ @1@. Name another compiler in CXX.'
        .format(cpp.get_id(), cpp.version()))
endif
add_project_arguments(
    # Debian 12's Meson doesn't know this value of cpp_std, and warns of the usual spelling.
    '--std=c++23',
    '-DUROCE_VERSION="@0@"'.format(meson.project_version()),
    '-Wno-missing-field-initializers',
    # Prefetching for a write runs on any x86-64.
    cpp.get_supported_arguments('-mprfchw'),
    cpp.get_supported_arguments('-Wno-subobject-linkage'),
    language: 'cpp',
)
if get_option('fuzz')
    add_project_arguments('-fsanitize=fuzzer-no-link', '-fno-sanitize-recover=all', language: 'cpp')
endif

threads = dependency('threads')
fmt = dependency('fmt')
isal = dependency('libisal')
toml = dependency('tomlplusplus').partial_dependency(includes: true)  # its header-only form
cli11 = dependency('CLI11')
json = dependency('nlohmann_json')
dpdk = dependency('libdpdk', include_type: 'system')
ibverbs = dependency('libibverbs')
python = find_program('python3')

# The compiler is often newer than the system's C++ library, so what is installed carries its own.
own_cpp_library = get_option('b_sanitize') == 'none' ? ['-static-libstdc++'] : []

# Each folder may use only those before it.
layers = [
    'lib/base',
    'lib/sched',
    'lib/wire',
    'lib/abi',
    'lib/addressing',
    'lib/fault',
    'lib/config',
    'lib/dma',
    'lib/transport',
    'lib/cm',
    'lib/worker',
    'lib/fabric',
    'lib/objects',
    'lib/server',
    'drivers/shim',
    'drivers/net',
    'drivers/verbs',
    'drivers/preload',
    'lib/client',
    'app/dpdk-uroce',
    'app/uroce',
]
foreach layer : layers
    subdir(layer)
endforeach
custom_target('layers',
    command: [python, files('buildtools/check_layers.py'), '@OUTPUT@', '@DEPFILE@',
        meson.project_source_root(), layers],
    output: 'layers.checked',
    depfile: 'layers.d',
    build_by_default: true,
)

subdir('packaging')

if get_option('fuzz')
    subdir('test/fuzz')
endif
if get_option('tests')
    subdir('test')
    subdir('dts/programs')
endif
