if sharding_dep.found()
  sharding_test = executable(
    'sharding_test',
    'activations_test.cc',
    'checkpoint_test.cc',
    'deepspeed_test.cc',
    'fsdp_test.cc',
    'gpu_test.cc',
    'training_test.cc',
    'zero_test.cc',
    dependencies: [test_deps, sharding_dep, cuda_dep],
    override_options: test_options + ['unity=on', 'unity_size=100'],
  )
  common = {'timeout': 900, 'workdir': meson.current_source_dir()}
  alone = {'OMP_NUM_THREADS': '1', 'NCCL_SOCKET_IFNAME': 'lo'}
  test('sharding', sharding_test, args: '--gtest_filter=-OnGpu.*', env: alone, kwargs: common)

  # libtorch settles on its devices early, so each kind gets a process.
  on_gpu = common + {'args': '--gtest_filter=OnGpu.*'}
  test('sharding on GPUs', sharding_test, env: alone, suite: 'gpu', kwargs: on_gpu)
  test(
    'sharding on stand-ins',
    sharding_test,
    env: alone + {'FAKE_TORCH_GPU': fake_torch_gpu.full_path(), 'LD_LIBRARY_PATH': fakes_folder},
    depends: fakes,
    kwargs: on_gpu,
  )
endif
