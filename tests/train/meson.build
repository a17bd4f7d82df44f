if not train_support_dep.found()
  subdir_done()
endif

test(
  'train',
  executable(
    'train_test',
    'config_test.cc',
    'token_file_test.cc',
    link_with: sharding_formats,
    dependencies: [test_deps, train_support_dep],
    override_options: test_options + ['unity=on', 'unity_size=100'],
  ),
  workdir: meson.project_source_root(),
)
