gpu_library = static_library(
  'gpu',
  'announcement.cc',
  'channel.cc',
  'gpu_group.cc',
  'nccl_choice.cc',
  'nccl_team.cc',
  'runner.cc',
  'stager.cc',
  'two_level.cc',
  dependencies: cuda_dep,
  override_options: ['unity=on', 'unity_size=100', 'optimization=2'],
)
gpu_dep = declare_dependency(link_with: gpu_library, dependencies: cuda_dep)
