# The readers of the files that users bring. The fuzzers build them without PyTorch.
train_reader_sources = files(
  'data/token_file.cc',
  'settings/config.cc',
  'settings/spelling.cc',
  'settings/yaml_document.cc',
  'settings/yaml_settings.cc',
)

train_support_dep = dependency('', required: false)
if not sharding_dep.found()
  subdir_done()
endif
yaml_dep = dependency('yaml-cpp', required: false)
summary(
  'optireduce-train',
  yaml_dep.found() ? 'built' : 'LEFT OUT: needs libyaml-cpp-dev',
  section: 'Optional parts',
)
if not yaml_dep.found()
  subdir_done()
endif

# All that needs no libtorch. It calls sharding_formats, which the sharding library holds too.
train_support = static_library(
  'train_support',
  train_reader_sources,
  include_directories: sharding_include,
  dependencies: [core_dep, yaml_dep],
  override_options: ['unity=on', 'unity_size=100', 'optimization=2'],
)
train_support_dep = declare_dependency(
  link_with: train_support,
  include_directories: sharding_include,
  dependencies: [core_dep, yaml_dep],
)
