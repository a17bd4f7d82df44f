"""The trainer on GPUs: real ones, stand-ins, and none."""

import re
from dataclasses import dataclass

import pytest
import torch

from trainer import ROOT, STEPS

FAKES = ROOT / "build/tests/gpu/fake"
PRELOADED = [ROOT / "build/tests/train/libstand_in_gpus.so", FAKES / "libfake_torch_gpu.so"]


@dataclass
class Gpus:
    count: int
    variables: dict


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpus(request, tmp_path):
    if request.param == "cuda":
        if torch.cuda.device_count() == 0:
            pytest.skip("this host has no GPU")
        return Gpus(min(torch.cuda.device_count(), 2), {})
    if not all(file.exists() for file in [*PRELOADED, FAKES / "libnccl.so.2"]):
        pytest.skip("./run test builds the stand-ins, given CUDA's and NCCL's headers")
    preload = " ".join(map(str, PRELOADED))
    return Gpus(2, {"LD_PRELOAD": preload, "LD_LIBRARY_PATH": str(FAKES), "TMPDIR": str(tmp_path)})


@pytest.mark.parametrize(("sharding", "backend"), [("zero1", "cpu"), ("full", "nccl")])
def test_gpus_go_on_from_the_cpu_and_follow_it(
    trainer, alone, lone_trainer, gpus, sharding, backend
):
    listed = ",".join(map(str, reversed(range(gpus.count))))
    flags = [f"--gpus={listed}", f"--batch-size={8 // gpus.count}", f"--sharding={sharding}"]
    flags += [
        f"--sync-backend={backend}",
        f"--resume={lone_trainer.checkpoints}/step_36.safetensors",
    ]
    result = trainer.run(STEPS, *flags, **gpus.variables)
    assert f"on {gpus.count} GPU rank" in result.log
    assert result.column("loss") == pytest.approx(alone.column("loss")[36:], rel=1e-3)


def test_a_gpu_is_the_default_and_can_offload(trainer, alone, gpus):
    trainer.configure(target_device=None, activation_checkpointing=True)
    offload = trainer.deepspeed(
        zero_optimization={"stage": 3, "offload_param": {"device": "cpu"}},
        activation_checkpointing={"cpu_checkpointing": True},
    )
    result = trainer.run("--max-steps=3", "--batch-size=8", offload, **gpus.variables)
    assert "on 1 GPU rank" in result.log
    assert "warning" not in result.log
    assert result.column("loss") == pytest.approx(alone.column("loss")[:3], rel=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="this host has a GPU")
@pytest.mark.parametrize("flag", ["--target-device gpu", "--gpus 0,1", "--sync-backend nccl"])
def test_a_missing_gpu_is_one_error(trainer, flag):
    (line,) = trainer.run(*flag.split(), status=1).log.splitlines()
    assert re.search(rf"error: {flag.split()[0]}.* cannot be used: .*--target-device cpu", line)
