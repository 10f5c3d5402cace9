"""Checks on small models, which compare results exactly, and checks that run one benchmark."""

import json
from pathlib import Path

import torch

from arcring.bench.gpu_check.machine import TINY, Failed, Machine, logged
from arcring.checkpoint import open_checkpoint

STEPS = 12
TRAINING = f"{TINY} --dropout 0.1 --lr-schedule constant --ema-decay 0.9 --eval-max-tasks 4 --deterministic"
NO_EVALUATION = "--eval-freq 0 --test-epochs 0"


def kernels(machine: Machine) -> str:
    return machine.python("-m", "arcring.bench.gpu_check.kernels", machine.device)


def parity(flags: str, machine: Machine) -> str:
    report = json.loads(machine.arcring(f"parity {TINY} {flags} --json"))
    return f"largest difference {max(report['loss'], *report['gradients'].values()):.1e} of {report['tolerance']:g}"


def with_offload(machine: Machine) -> str:
    losses = _losses(_train(machine, "offload", "--cpu-offload"))
    if len(losses) != STEPS or not losses[-1] < losses[0]:
        raise Failed(f"the loss did not fall in {STEPS} steps: {losses}")
    return f"loss {losses[0]:.3f} to {losses[-1]:.3f}"


def without_offload(machine: Machine) -> str:
    ours = _losses(_train(machine, "no-offload", f"--no-cpu-offload {NO_EVALUATION}"))
    theirs = _losses(_train(machine, "offload", "--cpu-offload"))
    gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    if not all(gap < 0.02 for gap in gaps):
        raise Failed(f"the losses differ from those with offload by up to {max(gaps):.2g}")
    return f"losses within {max(gaps):.1e} of those with offload"


def resume(machine: Machine) -> str:
    flags = f"--cpu-offload {NO_EVALUATION}"
    _train(machine, "resumed", flags, STEPS // 2)
    runs = _train(machine, "resumed", flags), _train(machine, "offload", "--cpu-offload")
    resumed, unbroken = (open_checkpoint(run).read("") for run in runs)
    if differing := [name for name in unbroken if not torch.equal(resumed[name], unbroken[name])]:
        raise Failed(f"{len(differing)} of {len(unbroken)} tensors differ from the unbroken run's, as {differing[0]}")
    return f"{len(unbroken)} tensors equal the unbroken run's bit for bit"


def evaluate(machine: Machine) -> str:
    run, results = _train(machine, "offload", "--cpu-offload"), machine.folder / "results"
    machine.arcring("train --eval-only", "--out-dir", str(run), "--results-dir", str(results))
    again, first = (json.loads((each / "eval/submission.json").read_text()) for each in (results, run / "results"))
    if not again or again != first:
        raise Failed("--eval-only gave other answers than the end of training")
    return f"{len(again)} tasks, answered as at the end of training"


def graphs(machine: Machine) -> str:
    results = machine.bench("generate --precision float32 --no-tf32 --sample 1", "--repeats 1 --decoder-layers 4")
    if machine.device == "cuda" and not results["CUDA graphs captured"]["value"]:
        raise Failed("no CUDA graph was captured, so none was checked")
    return ", ".join(f"{name} {each['value']:.3g}" for name, each in results.items() if name.startswith("speed"))


def attention_speed(machine: Machine) -> str:
    results = machine.bench("attention --parts batches", "--config gpu --precision bfloat16 --repeats 10")
    result = next(each for name, each in results.items() if "efficiency" in name)
    return machine.require_speed(f"{result['name']}: {result['value']:.3g}", result["value"], result["at_least"])


def _train(machine: Machine, name: str, flags: str, steps: int = STEPS) -> Path:
    """A finished run is not trained again, so checks can share one and still run alone."""
    run = machine.folder / name
    if len(_losses(run)) < steps:
        machine.arcring(f"train {TRAINING} {flags} --steps {steps}", "--out-dir", str(run))
    return run


def _losses(run: Path) -> list[float]:
    return [record["loss"] for record in logged(run, "train")]
