c10d_dep = dependency('', required: false)
python = import('python').find_installation(pure: false, required: get_option('torch'))
if not python.found()
  subdir_done()
endif

torch_search = run_command(python, files('../scripts/find_torch.py'), check: false)
torch_option = get_option('torch').require(
  torch_search.returncode() == 0,
  error_message: 'PyTorch is not installed for ' + python.full_path(),
)
if not torch_option.require(
  cpp.has_header('Python.h', dependencies: python.dependency(required: false)),
  error_message: 'Python.h is missing. On Debian or Ubuntu: sudo apt install python3-dev',
).allowed()
  subdir_done()
endif
torch_dir = torch_search.stdout().strip()
# Reading the file also makes an upgrade of PyTorch configure the build again.
torch_version = import('fs').read(torch_dir / 'version.py').split('__version__ = \'')[1].split('\'')[0]

torch_dep = declare_dependency(
  compile_args: ['-isystem', torch_dir / 'include', '-DUSE_DISTRIBUTED'],
  dependencies: [
    cpp.find_library('torch_cpu', dirs: torch_dir / 'lib'),
    cpp.find_library('c10', dirs: torch_dir / 'lib'),
  ],
)

c10d_include = include_directories('include')
c10d_library = shared_library(
  'optireduce_c10d',
  'autograd_threads.cc',
  'backend.cc',
  'backend_life.cc',
  'backward_wait.cc',
  'c10d.cc',
  'call.cc',
  'call_work.cc',
  'carrier.cc',
  'collectives.cc',
  'elements.cc',
  'gpus.cc',
  'gradients.cc',
  'interrupts.cc',
  'lazy_signs.cc',
  'membership.cc',
  'sparse.cc',
  'staging.cc',
  'store_rendezvous.cc',
  'torch_device.cc',
  include_directories: c10d_include,
  dependencies: [gpu_dep, torch_dep],
  # Nearly all of a file's compile time goes to libtorch's headers, so parse them once.
  override_options: ['unity=on', 'unity_size=100', 'optimization=2'],
  install: true,
  install_rpath: '$ORIGIN',
)
c10d_dep = declare_dependency(
  link_with: c10d_library,
  include_directories: c10d_include,
  dependencies: [core_dep, torch_dep],
)
install_headers('include/optireduce/c10d.h', subdir: 'optireduce')

subdir('python')
