sample_config = meson.project_source_root() / 'config/dpdk.cfg.example'
test(
  'config',
  executable(
    'config_test',
    'dpdk_config_test.cc',
    'settings_test.cc',
    cpp_args: f'-DSAMPLE_CONFIG="@sample_config@"',
    dependencies: test_deps,
    override_options: test_options,
  ),
  suite: 'address',
)
