# Stand-ins under the real libraries' names, for tests that put this folder on LD_LIBRARY_PATH.
fakes_folder = meson.current_build_dir()
fakes = []
fake_options = {'dependencies': late_stream_dep, 'override_options': test_options}
if cuda_found
  fakes += shared_library('cuda', 'driver.cc', soversion: 1, cpp_args: cuda_args, kwargs: fake_options)
endif
if nccl_found
  fakes += shared_library('nccl', 'nccl.cc', soversion: 2, cpp_args: cuda_args, kwargs: fake_options)
endif
if c10d_dep.found()
  fake_torch_gpu = shared_library(
    'fake_torch_gpu',
    'torch_operators.cc',
    'torch_streams.cc',
    dependencies: [late_stream_dep, torch_dep],
    override_options: test_options + ['unity=on'],
  )
  fakes += fake_torch_gpu
endif
