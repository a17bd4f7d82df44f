"""What optireduce-train learns and prints."""

import os
import pty
import re
import subprocess
import sys

import pytest
import torch

from trainer import PATIENCE_S, STEPS


def test_it_learns_text(alone):
    assert alone.column("step") == list(range(1, 41))
    losses = alone.column("loss")
    assert losses[0] == pytest.approx(5.55, abs=0.1)  # ln 256
    assert sum(losses[-5:]) / 5 < 3.3


@pytest.mark.parametrize(
    "sharding",
    [
        "none --ranks=2 --grad-accum=2",
        "zero1 --ranks=2 --grad-accum=2",
        "grad-op --ranks=2 --grad-accum=2",
        "hybrid --ranks=4 --shard-ranks=2",
    ],
)
def test_ranks_that_lose_packets_follow_one_rank_alone(trainer, alone, sharding):
    shared = trainer.run(STEPS, "--sharding", *sharding.split(), OPTIREDUCE_SIMULATE="loss=1%")
    assert shared.column("loss") == pytest.approx(alone.column("loss"), rel=2e-3)
    assert shared.column("epoch") == alone.column("epoch")


def test_it_joins_a_torchrun_job(trainer, alone):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    joined = trainer.run(STEPS, "--batch-size=4", "--sharding=full", under=[*torchrun, *local])
    assert joined.column("loss") == pytest.approx(alone.column("loss"), rel=2e-3)


@pytest.mark.parametrize("flags", ["--dtype=bf16 --sharding=full", "--dtype=f16"])
def test_half_precision_stays_near_full(trainer, alone, flags):
    half = trainer.run(STEPS, "--batch-size=8", *flags.split())
    assert half.column("loss") != alone.column("loss")
    assert half.column("loss") == pytest.approx(alone.column("loss"), rel=0.05)


def test_without_data_it_says_so_and_learns_what_it_generates(trainer):
    trainer.data = []
    trainer.configure(target_device=None)
    result = trainer.run(STEPS, "--batch-size=8", OPTIREDUCE_LOG_LEVEL="warn")
    assert re.fullmatch(r".*warning: .*generated data\n", result.log)
    assert result.lines[-1]["loss"] < result.lines[0]["loss"] - 1


def test_a_run_that_diverges_prints_json_and_keeps_its_checkpoints(trainer):
    trainer.configure(learning_rate=1e60, save_interval=1, max_checkpoints=1)
    result = trainer.run("--max-steps=5")
    finite = [line["step"] for line in result.lines if line["loss"] is not None]
    assert finite[-1] < 5
    assert trainer.saved_steps() == [finite[-1], 5]
    assert result.log.count("the loss is not finite") == 1


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="this PyTorch has no MKL")
def test_what_libraries_print_stays_out_of_the_json(trainer):
    result = trainer.run("--max-steps=1", MKL_VERBOSE="1")
    assert "MKL_VERBOSE" in result.log
    assert result.column("step") == [1]


def test_bad_data_is_named_once_before_training(trainer):
    (trainer.folder / "a.bin").write_bytes(bytes(4000) + (256).to_bytes(4, "little"))
    result = trainer.run("-d", "a.bin", "--ranks=2", status=1)
    assert result.log.count("error") == 1
    assert "a.bin has the id 256 at token 1000, but vocab_size is 256" in result.log
    assert not result.lines
    assert not trainer.checkpoints.exists()


def test_a_model_too_large_for_the_host_is_refused(trainer):
    trainer.configure({"hidden_size": 2**20, "num_layers": 100})
    assert "on this host, which has" in trainer.run(status=1).log


def test_a_bad_flag_is_named(trainer):
    assert '"0,0" must be different GPUs' in trainer.run("--gpus=0,0", status=2).log


def test_a_terminal_gets_a_progress_bar(trainer):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        subprocess.run(
            [trainer.program, "-f", "config.yaml"],
            cwd=trainer.folder,
            env=trainer.environment | {"TERM": "xterm"},
            stdout=terminal,
            timeout=PATIENCE_S,
            check=True,
        )
        shown = b""
        while not shown.endswith(b"\n"):
            shown += os.read(screen.fileno(), 4096)
    last = r"\r12/12 \[#+\] loss [\d.]+  [\d.]+ it/s  0:00 left  [\d.]+ [MG]B  0.00% dropped"
    assert re.search(last, shown.decode())
