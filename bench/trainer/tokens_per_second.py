"""Measures optireduce-train's tokens per second against the same model in PyTorch over Gloo."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import harmonic_mean

HERE = Path(__file__).resolve().parent
LAB = str(Path(sys.executable).with_name("optireduce-lab"))
TRAIN = [str(Path(sys.executable).with_name("optireduce-train")), "--headless"]
TRAIN += ["-f", "config.json", "-d", "step.txt", "--target-device=cpu"]
TORCH = [sys.executable, str(HERE / "llama_rank.py"), "config.json", "step.txt"]
SHARDINGS = ["none", "zero1", "grad-op", "full", "hybrid"]
NETWORKS = {"unshaped": [], "1gbit": ["--rate=1gbit"], "1gbit-lossy": ["--rate=1gbit", "--loss=1%"]}
WARM_UP_STEPS = 2
# The shipped small.yaml.
MODEL = {
    "hidden_size": 256,
    "num_layers": 6,
    "num_heads": 8,
    "kv_heads": 4,
    "intermediate_size": 768,
    "vocab_size": 256,
    "max_seq_len": 128,
    "rope_theta": 10000,
}
BATCH_SIZE = 4


@dataclass
class Result:
    tokens_per_s: float
    loss: float


def configure(folder: Path, learning_rate: float, steps: int) -> None:
    trainer = {"learning_rate": learning_rate, "max_steps": steps, "batch_size": BATCH_SIZE}
    config = {"model": MODEL, "trainer": trainer | {"log_interval": 1}}
    (folder / "config.json").write_text(json.dumps(config))


def run(command: list[str], folder: Path, algorithm: str = "Optireduce") -> str:
    quiet = {"TORCH_CPP_LOG_LEVEL": "ERROR", "PYTHONWARNINGS": "ignore"}
    quiet |= {"OPTIREDUCE_LOG_LEVEL": "error"}
    environment = os.environ | quiet | {"OMP_NUM_THREADS": "1", "GLOO_ALGO": algorithm}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def result_of(output: str) -> Result:
    lines = [json.loads(line) for line in output.splitlines()[WARM_UP_STEPS:]]
    return Result(harmonic_mean([line["tokens/s"] for line in lines]), lines[-1]["loss"])


def prepare(folder: Path, ranks: int) -> str:
    """Writes one step's text, so that its order cannot matter, and returns the first weights."""
    length = ranks * BATCH_SIZE * MODEL["max_seq_len"] + 1
    text = (HERE.parents[1] / "LICENSE").read_bytes()
    (folder / "step.txt").write_bytes((text * (length // len(text) + 1))[:length])
    configure(folder, learning_rate=0, steps=1)
    run([*TRAIN, "--checkpoint-dir=first"], folder)
    return "first/step_1.safetensors"


def compare(lab: list[str], sharding: str, folder: Path, weights: str) -> tuple[Result, Result]:
    theirs = run([*lab, "--", *TORCH, weights, sharding], folder, "Ring")
    flags = [f"--sharding={sharding}", *(["--shard-ranks=2"] if sharding == "hybrid" else [])]
    with tempfile.TemporaryDirectory() as checkpoints:
        ours = run([*lab, "--", *TRAIN, *flags, f"--checkpoint-dir={checkpoints}"], folder)
    return result_of(theirs), result_of(ours)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run bench trainer", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--shardings", nargs="+", choices=SHARDINGS, default=SHARDINGS)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    if "hybrid" in arguments.shardings and arguments.ranks % 2:
        parser.error("hybrid needs an even number of --ranks")
    print("| Network | --sharding | PyTorch, tokens/s | Ours | Speed-up | Last loss | Ours |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        weights = prepare(Path(name), arguments.ranks)
        configure(Path(name), learning_rate=3e-4, steps=WARM_UP_STEPS + arguments.steps)
        for network in arguments.networks:
            lab = [LAB, f"--ranks={arguments.ranks}", "--mtu=9000", *NETWORKS[network]]
            for sharding in arguments.shardings:
                theirs, ours = compare(lab, sharding, Path(name), weights)
                print(
                    f"| {network} | {sharding} | {theirs.tokens_per_s:,.0f} "
                    f"| {ours.tokens_per_s:,.0f} | {ours.tokens_per_s / theirs.tokens_per_s:.2f}x "
                    f"| {theirs.loss:.4f} | {ours.loss:.4f} |",
                    flush=True,
                )
                if not math.isclose(theirs.loss, ours.loss, rel_tol=0.01):
                    print("the losses differ, so the two did not train alike", file=sys.stderr)
                    return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
