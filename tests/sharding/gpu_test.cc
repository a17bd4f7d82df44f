// Sharding on CUDA devices, or on the stand-in that FAKE_TORCH_GPU names.

#include <dlfcn.h>

#include <cstdlib>

#include "cuda/nccl_group.h"
#include "tests/sharding/trainer.h"

namespace optireduce::sharding {
namespace {

class OnGpu : public WithFolder {
 protected:
  static constexpr int kGpuSteps = 3;
  static constexpr double kOtherKernels = 1e-4;
  using Body = std::function<void(const Group&, torch::Device)>;

  void SetUp() override {
    const char* const fake = std::getenv("FAKE_TORCH_GPU");
    if (fake != nullptr) {
      ASSERT_NE(::dlopen(fake, RTLD_NOW), nullptr) << ::dlerror();
    } else if (gpu_count() == 0) {
      GTEST_SKIP() << error_of([] { use_gpu(0); });
    }
    type_ = fake != nullptr ? c10::kPrivateUse1 : c10::kCUDA;
    gpus = fake != nullptr ? 8 : gpu_count();
    ::setenv("TMPDIR", folder.c_str(), 1);
  }
  void TearDown() override { ::unsetenv("TMPDIR"); }

  void on_gpus(int ranks, NcclUse nccl, const Body& body) {
    const auto on_own_gpu = [&](const Group& group) {
      // Ranks that shared a GPU would share its autograd thread too, unless a scope keeps them off.
      std::optional<ExactScope> own_thread;
      if (ranks > gpus) own_thread.emplace();
      body(group, torch::Device(type_, static_cast<c10::DeviceIndex>(group.rank() % gpus)));
    };
    on_ranks(ranks, on_own_gpu,
             [&](int /*rank*/, Communicator::Options& options) { options.settings.nccl = nccl; });
  }

  void expect_to_follow_the_cpu(int ranks, NcclUse nccl, const std::function<void(Way&)>& vary) {
    static const StateDict expected = one_process(kGpuSteps);
    on_gpus(ranks, nccl, [&](const Group& group, torch::Device device) {
      for (Way way : strategies(ranks)) {
        way.device = device;
        vary(way);
        SCOPED_TRACE(way.name);
        Trainer trainer(group, way);
        expect_near(outcome(trainer, 0, kGpuSteps), expected, kOtherKernels);
        const bool offloads = (way.fsdp ? way.fsdp->offload : way.zero->offload) != Offload::kNone;
        for (const torch::Tensor& shard : trainer.optimizer->param_groups()[0].params())
          EXPECT_EQ(shard.device(), offloads ? torch::kCPU : device);
      }
    });
  }

  int gpus = 0;

 private:
  c10::DeviceType type_ = c10::kCPU;
};

TEST_F(OnGpu, EveryStrategyFollowsTheCpuWhenStaged) {
  expect_to_follow_the_cpu(4, NcclUse::kNone, [](Way&) {});
}

TEST_F(OnGpu, EveryStrategyFollowsTheCpuOverNccl) {
  if (gpus < 2) GTEST_SKIP() << "NCCL needs a GPU for each of 2 ranks";
  // Unlike require_nccl, this lets a stand-in come before PyTorch's NCCL.
  const std::string lack = error_of(optireduce::detail::cuda::nccl_version);
  if (lack.starts_with("no NCCL")) GTEST_SKIP() << lack;
  expect_to_follow_the_cpu(2, NcclUse::kAll,
                           [](Way& way) { way.recompute = Recompute::kAroundUnits; });
}

TEST_F(OnGpu, OffloadKeepsTheShardsInHostMemory) {
  for (const Offload offload : {Offload::kParams, Offload::kFull}) {
    expect_to_follow_the_cpu(2, NcclUse::kNone, [&](Way& way) {
      (way.fsdp ? way.fsdp->offload : way.zero->offload) = offload;
      way.recompute = offload == Offload::kFull ? Recompute::kInsideUnits : Recompute::kNever;
    });
  }
  EXPECT_THAT(log.take(), IsEmpty());
}

TEST_F(OnGpu, ACheckpointResumesMixedPrecisionBitForBit) {
  on_gpus(2, NcclUse::kNone, [&](const Group& group, torch::Device device) {
    for (const Offload offload : {Offload::kNone, Offload::kFull}) {
      const Way way{.fsdp = FsdpOptions{.offload = offload, .precision = Precision::kFloat16},
                    .device = device};
      Trainer first(group, way);
      Trainer resumed(group, way);
      for (Trainer* const each : {&first, &resumed})
        each->scaler.emplace(group, LossScaleOptions{.initial_scale = 64});
      first.train(0, 2);
      save_checkpoint(folder / "run", group, first.training());
      load_checkpoint(folder / "run", group, resumed.training());
      expect_near(outcome(resumed, 2, 1), outcome(first, 2, 1));
    }
  });
}

TEST_F(OnGpu, AScopeAroundBackwardReachesTheGradients) {
  on_gpus(1, NcclUse::kNone, [](const Group& /*group*/, torch::Device device) {
    const torch::Tensor x = torch::ones({2}, device).requires_grad_();
    using optireduce::detail::DeliveryChoice;
    DeliveryChoice seen;
    x.register_hook([&](const torch::Tensor&) { seen = optireduce::detail::current_delivery(); });
    const BoundedScope bounded;
    x.square().sum().backward();
    EXPECT_EQ(seen.kind, DeliveryChoice::Kind::kBounded);
  });
}

TEST_F(OnGpu, CpuCheckpointingFreesTheInputAndGivesTheSameGradients) {
  on_gpus(2, NcclUse::kNone, [](const Group& group, torch::Device device) {
    const auto layer = [](const torch::Tensor& h) { return h.tanh().square(); };
    const torch::Tensor plain = noise({7, 9}, 0).to(device).requires_grad_();
    layer(plain * 2).sum().backward();
    for (const int bits : {0, 1, 2, 3, 4, 5, 6, 7}) {
      const ActivationOptions options{.partition_activations = (bits & 1) != 0,
                                      .cpu_checkpointing = (bits & 2) != 0,
                                      .contiguous_memory_optimization = (bits & 4) != 0,
                                      .number_checkpoints = bits / 4,
                                      .synchronize_checkpoint_boundary = bits == 7};
      const torch::Tensor x = plain.detach().clone().requires_grad_();
      torch::Tensor input = x * 2;
      const c10::weak_intrusive_ptr<c10::StorageImpl> memory = input.storage().getWeakStorageImpl();
      const torch::Tensor y = ActivationCheckpointer(options, group)(layer, std::move(input));
      EXPECT_EQ(memory.expired(), bits != 0) << bits;
      y.sum().backward();
      EXPECT_TRUE(x.grad().equal(plain.grad())) << bits;
    }
  });
  EXPECT_THAT(log.take(), IsEmpty());
}

TEST(Gpus, ThatAreMissingAreNamed) {
  EXPECT_THAT(error_of([] { use_gpu(gpu_count()); }), testing::StartsWith("no GPU"));
}

}  // namespace
}  // namespace optireduce::sharding
