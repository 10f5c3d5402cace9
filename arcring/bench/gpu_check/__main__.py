"""Run the checks in order, and print each result as it comes."""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import tyro

from arcring.bench.gpu_check import presets, small
from arcring.bench.gpu_check.machine import Failed, Machine
from arcring.config.settings import require
from arcring.errors import ArcringError, UserError

Check = tuple[Callable[[Machine], str], float]  # With the most seconds that it may take.

EXACT = "--precision float32 --no-tf32"
BFLOAT16 = "--precision bfloat16 --no-cpu-offload --recompute block --task-embedding"
RECIPE = "--optimizer normuon --task-embedding --task-modulation --task-gates --upright-share 0.3 --objects --copy-head"
CHECKS: dict[str, Check] = {  # The most telling first, since time may run out.
    "gpu-20": (partial(presets.train_stop_resume_evaluate, "gpu-20"), 240),
    "step-speed": (presets.step_speed, 240),
    "kernels": (small.kernels, 60),
    "arc2": (partial(presets.train_stop_resume_evaluate, "arc2"), 240),
    "parity-float32": (
        partial(small.parity, f"{EXACT} {RECIPE} --fsdp-unit-size 1 --grad-accum 2 --layout zigzag"),
        60,
    ),
    "dry-run": (presets.dry_run, 240),
    "graphs": (small.graphs, 60),
    "gpu": (partial(presets.train_stop_resume_evaluate, "gpu"), 180),
    "offload": (small.with_offload, 75),
    "resume": (small.resume, 100),
    "compile": (partial(small.parity, "--compile --steps 2"), 150),
    "parity-bfloat16": (partial(small.parity, BFLOAT16), 60),
    "parity-empty": (partial(small.parity, f"{EXACT} --context-pairs 0 --batch-size 1 --ring-size 1"), 60),
    "no-offload": (small.without_offload, 75),
    "evaluate": (small.evaluate, 75),
    "attention-speed": (small.attention_speed, 75),
}


@dataclass(frozen=True)
class Options:
    """Check the GPU presets, the kernels, resuming, evaluation and speed on all of this machine's GPUs."""

    device: Literal["cuda", "cpu"] = "cuda"
    """`cpu` rehearses the same checks at toy size."""
    ranks: int | None = None
    """The default is one for each GPU, and 1 on the CPU."""
    only: tuple[str, ...] = ()
    """Names of the checks to run, as in the table. The default is all."""
    seconds: float = 560.0
    """Time for all checks. One that is cut short, or never starts, fails."""

    def __post_init__(self) -> None:
        require(self, "ranks", 1)
        require(self, "seconds", 0, above=True)


def run_checks(machine: Machine, checks: Mapping[str, Check], seconds: float) -> int:
    """Print a row of the table as each check ends, and return how many failed."""
    end, failures = time.monotonic() + seconds, 0
    print(f"{'check':<16} {'result':<6} {'seconds':>7}  details", flush=True)
    for name, (check, limit) in checks.items():
        start = time.monotonic()
        machine.deadline, machine.log = min(end, start + limit), machine.folder / f"{name}.log"
        try:
            result, details = "ok", check(machine)
        except Exception as error:
            result, details = "FAILED", str(error) if isinstance(error, Failed | ArcringError) else repr(error)
            failures += 1
        print(f"{name:<16} {result:<6} {time.monotonic() - start:7.0f}  {details}", flush=True)
    return failures


def _find_machine(options: Options) -> Machine:
    if unknown := [name for name in options.only if name not in CHECKS]:
        raise UserError(f"there is no check {unknown[0]!r}. Choose from {', '.join(CHECKS)}.")
    if torch.__version__ < "2.11":
        raise UserError(f"this is torch {torch.__version__}, but arcring needs 2.11 or later.")
    name, ranks = "cpu", 1
    if options.device == "cuda":
        if not torch.cuda.is_available():
            raise UserError(f"torch {torch.__version__} finds no GPU. To rehearse without one, use --device cpu.")
        name, ranks = torch.cuda.get_device_name(), torch.cuda.device_count()
    return Machine(options.device, options.ranks or ranks, Path(tempfile.mkdtemp(prefix="arcring-gpu-check-")), name)


def main(argv: Sequence[str]) -> int:
    try:
        options = tyro.cli(Options, prog="launch/gpu-check.sh", args=argv)
        machine = _find_machine(options)
    except UserError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return error.exit_status
    print(f"{machine.ranks} x {machine.name}, torch {torch.__version__}", flush=True)
    checks = {name: CHECKS[name] for name in options.only or CHECKS}
    if failures := run_checks(machine, checks, options.seconds):
        for checkpoint in machine.folder.glob("*/AtomicDirectory_checkpoint_*"):  # They take gigabytes.
            shutil.rmtree(checkpoint)
        print(f"{failures} of {len(checks)} checks failed. Their logs are in {machine.folder}.")
        print("To run some again, with all the time to themselves, name them after --only.")
        return 1
    shutil.rmtree(machine.folder)
    print(f"All {len(checks)} checks passed.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
