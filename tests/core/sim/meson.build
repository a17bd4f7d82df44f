simulator_test = executable(
  'simulator_test',
  'simulator_test.cc',
  dependencies: [test_deps, sim_dep],
  override_options: test_options,
)
# Under a sanitizer there is time for a few dozen seeds only.
test(
  'simulator',
  simulator_test,
  args: get_option('b_sanitize') == 'none' ? [] : '--gtest_filter=-*OverSeededFaults',
  suite: 'address',
  timeout: 600,
)
