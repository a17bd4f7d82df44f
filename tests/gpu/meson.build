late_stream_dep = declare_dependency(
  link_with: shared_library('late_stream', 'late_stream.cc', include_directories: root_include),
  dependencies: core_dep,
)
subdir('fake')

test(
  'gpu staging',
  executable(
    'staging_test',
    'nccl_team_test.cc',
    'staging_test.cc',
    dependencies: [test_deps, gpu_dep, late_stream_dep],
    override_options: test_options + ['unity=on'],
  ),
  suite: ['address', 'thread'],
  timeout: 300,
)

cuda_test = executable(
  'cuda_test',
  'cuda_test.cc',
  cpp_args: nccl_found ? '-DOPTIREDUCE_HAS_NCCL' : [],
  dependencies: [test_deps, gpu_dep],
  override_options: test_options,
)
test('cuda', cuda_test, env: {'NCCL_SOCKET_IFNAME': 'lo'}, suite: 'gpu', timeout: 600)
test(
  'cuda on stand-ins',
  cuda_test,
  env: {'LD_LIBRARY_PATH': fakes_folder},
  depends: fakes,
  suite: 'thread',
  timeout: 300,
)
