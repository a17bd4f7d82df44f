# Only headers are needed. The driver and NCCL are loaded when first used.
cuda_roots = []
nvcc = find_program('nvcc', required: false)
if nvcc.found()
  cuda_roots += import('fs').parent(import('fs').parent(nvcc.full_path()))
endif
cuda_args = []
foreach root : cuda_roots + '/usr/local/cuda'
  # Naming /usr/include again would break the standard library's #include_next.
  if cuda_args.length() == 0 and root != '/usr' and import('fs').is_file(root / 'include/cuda.h')
    cuda_args = ['-isystem', root / 'include']
  endif
endforeach

cuda_found = cpp.has_header('cuda.h', args: cuda_args, required: get_option('cuda'))
nccl_found = cpp.check_header(
  'nccl.h',
  args: cuda_args,
  required: get_option('nccl').require(cuda_found, error_message: 'NCCL needs the CUDA toolkit'),
)

cuda_library = static_library(
  'cuda_layer',
  cuda_found ? 'driver.cc' : 'no_driver.cc',
  nccl_found ? 'nccl_group.cc' : 'no_nccl.cc',
  cpp_args: cuda_args,
  dependencies: [core_dep, dependency('dl')],
)
cuda_dep = declare_dependency(link_with: cuda_library, dependencies: core_dep)
