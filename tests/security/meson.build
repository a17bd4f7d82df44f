# The promises of docs/security.md. They measure and cap memory, so they run without sanitizers.
security_sources = files('escaping_test.cc', 'replay_test.cc', 'start_up_test.cc', 'strangers_test.cc')
security_deps = [test_deps, sim_dep]
if train_support_dep.found()
  security_sources += files('file_limits_test.cc')
  security_deps += [train_support_dep, sharding_formats_dep]
endif

test(
  'security',
  executable(
    'security_test',
    security_sources,
    dependencies: security_deps,
    override_options: test_options + ['unity=on', 'unity_size=100'],
  ),
  timeout: 300,
)
