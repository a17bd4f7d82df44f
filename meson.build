project(
  'optireduce',
  'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.3',
  default_options: ['cpp_std=c++20', 'buildtype=release', 'warning_level=2', 'b_ndebug=if-release'],
)

cpp = meson.get_compiler('cpp')
# Ranks must round alike, so the compiler may not fuse a multiply into an add.
add_project_arguments(
  cpp.get_supported_arguments('-ffp-contract=off', '-fno-semantic-interposition', '-Wshadow'),
  '-Wno-missing-field-initializers',
  # GCC 12 sees overlap in plain std::string sums (GCC bug 105329).
  cpp.get_supported_arguments('-Wno-restrict'),
  language: 'cpp',
)

missing = find_program('pkg-config', 'pkgconf', required: false).found() ? [] : ['pkg-config']
foreach library, package : {'libhwy': 'libhwy-dev', 'nlohmann_json': 'nlohmann-json3-dev'}
  missing += dependency(library, required: false).found() ? [] : package
endforeach
if missing.length() > 0
  error('Packages are missing. On Debian or Ubuntu: sudo apt install', ' '.join(missing))
endif

root_include = include_directories('.')
threads_dep = dependency('threads')

subdir('config')
subdir('core')
subdir('dpdk')
subdir('cuda')
subdir('gpu')
subdir('gloo_optireduce')
subdir('c10d_backend')
subdir('sharding')
subdir('tools')
subdir('tools/train')
subdir('bench')
subdir('examples')
subdir('cmake')
subdir('tests')

foreach part : [
  ['dpdk', 'DPDK', dpdk_found, 'libdpdk-dev and libnuma-dev'],
  ['cuda', 'GPU buffers in the benchmark', cuda_found, 'the CUDA toolkit'],
  ['nccl', 'NCCL', nccl_found, 'the CUDA toolkit and nccl.h'],
  ['gloo', 'Gloo algorithm', gloo_dep.found(), 'libgloo-dev'],
  ['torch', 'PyTorch backend', c10d_dep.found(), 'PyTorch and python3-dev'],
  ['tools', 'Programs', cli11_dep.found(), 'libcli11-dev'],
]
  why_not = get_option(part[0]).disabled() ? 'switched off' : 'LEFT OUT: needs ' + part[3]
  summary(part[1], part[2] ? 'built' : why_not, section: 'Optional parts')
endforeach
