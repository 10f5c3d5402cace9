"""The checks of launch/gpu-check.sh. Each runs the real commands in processes of its own, so none spoils the next."""

import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from arcring.checkpoint import open_checkpoint
from arcring.config.settings import require
from arcring.errors import ArcringError, UserError
from arcring.telemetry.records import read_records

SMALL = "--config tiny --train-data arc1:train@max_side=10 --eval-data arc1:eval@max_side=10 --max-side 10"
STEPS = 12
TRAINING = f"{SMALL} --dropout 0.1 --lr-schedule constant --ema-decay 0.9 --eval-max-tasks 4 --deterministic"
UNTESTED = "--eval-freq 0 --test-epochs 0"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1"  # Offline, the host's name may not resolve.


@dataclass(frozen=True)
class Options:
    """Check the kernels, training, resuming, evaluation and speed on all of this machine's GPUs."""

    device: Literal["cuda", "cpu"] = "cuda"
    """`cpu` rehearses the same checks at toy size."""
    ranks: int | None = None
    """The default is one for each GPU, and 1 on the CPU."""
    only: tuple[str, ...] = ()
    """Names of the checks to run, as in the table. The default is all."""
    seconds: float = 450.0
    """Time for all checks. One that is cut short, or that gets no turn, fails."""

    def __post_init__(self) -> None:
        require(self, "ranks", 1)
        require(self, "seconds", 0, above=True)


class Failed(Exception):
    """A check's verdict, in one line."""


@dataclass
class Machine:
    device: str
    ranks: int
    folder: Path
    name: str = "cpu"
    deadline: float = math.inf
    log: Path = Path()

    def python(self, *arguments: str) -> str:
        """The last line of a program's output. All of it goes to the check's log."""
        remaining = self.deadline - time.monotonic()
        if remaining <= 0:
            raise Failed("no time was left")
        # Files, since a pipe stays open for as long as any grandchild lives. A killed torchrun's ranks die with it.
        with self.log.open("a") as log, tempfile.TemporaryFile("w+") as output:
            print("python", *arguments, file=log, flush=True)
            try:
                command = [sys.executable, *arguments]
                status = subprocess.run(command, stdout=output, stderr=log, timeout=remaining).returncode
            except subprocess.TimeoutExpired:
                status = None
            output.seek(0)
            log.write(text := output.read())
        if status is None:
            raise Failed(f"timed out after {remaining:.0f} s")
        if status:
            lines = self.log.read_text(errors="replace").splitlines()
            causes = [line for line in lines if "error: " in line.lower() and "ChildFailedError" not in line]
            raise Failed(f"exit status {status}: {(causes or lines)[0 if causes else -1].strip()}")
        return text.strip().rpartition("\n")[2]

    def arcring(self, words: str, *more: str, ranks: int | None = None) -> str:
        ranks = ranks or self.ranks
        launcher = [*TORCHRUN.split(), f"--nproc-per-node={ranks}"] if ranks > 1 else []
        return self.python(*launcher, "-m", "arcring", *words.split(), *more, "--device", self.device)

    def train(self, name: str, flags: str, steps: int = STEPS) -> Path:
        """A finished run is not trained again, so checks can share one and still run alone."""
        run = self.folder / name
        if len(_losses(run)) < steps:
            self.arcring(f"train {TRAINING} {flags} --steps {steps}", "--out-dir", str(run))
        return run

    def bench(self, words: str, on_gpu: str) -> dict[str, dict[str, Any]]:
        size = on_gpu if self.device == "cuda" else f"{SMALL} --repeats 1"
        report = json.loads(self.arcring(f"bench {words} --ranks 1 --json {size}", ranks=1))
        return {figure["name"]: figure for figure in report["figures"]}

    def judge_speed(self, figure: Mapping[str, Any]) -> str:
        """The targets were set for an H100. Elsewhere the figure is only reported."""
        text = f"{figure['name']}: {figure['value']:.3g}"
        if "H100" in self.name and not figure["met"]:
            raise Failed(f"{text}, but the target is {figure['at_least']}")
        return text


def _losses(run: Path) -> list[float]:
    path = run / "metrics.jsonl"
    return [record["loss"] for record in (read_records(path) if path.exists() else []) if record["kind"] == "train"]


def _parity(flags: str) -> Callable[[Machine], str]:
    def check(machine: Machine) -> str:
        report = json.loads(machine.arcring(f"parity {SMALL} {flags} --json"))
        return f"largest difference {max(report['loss'], *report['gradients'].values()):.1e} of {report['tolerance']:g}"

    return check


def _train_with_offload(machine: Machine) -> str:
    losses = _losses(machine.train("offload", "--cpu-offload"))
    if len(losses) != STEPS or not losses[-1] < losses[0]:
        raise Failed(f"the loss did not fall in {STEPS} steps: {losses}")
    return f"loss {losses[0]:.3f} to {losses[-1]:.3f}"


def _train_without_offload(machine: Machine) -> str:
    ours = _losses(machine.train("no-offload", f"--no-cpu-offload {UNTESTED}"))
    theirs = _losses(machine.train("offload", "--cpu-offload"))
    gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    if not all(gap < 0.02 for gap in gaps):
        raise Failed(f"the losses differ from those with offload by up to {max(gaps):.2g}")
    return f"losses within {max(gaps):.1e} of those with offload"


def _resume(machine: Machine) -> str:
    machine.train("resumed", f"--cpu-offload {UNTESTED}", STEPS // 2)
    runs = machine.train("resumed", f"--cpu-offload {UNTESTED}"), machine.train("offload", "--cpu-offload")
    resumed, unbroken = (open_checkpoint(run).read("") for run in runs)
    if differing := [name for name in unbroken if not torch.equal(resumed[name], unbroken[name])]:
        raise Failed(f"{len(differing)} of {len(unbroken)} tensors differ from the unbroken run's, as {differing[0]}")
    return f"{len(unbroken)} tensors equal the unbroken run's bit for bit"


def _evaluate(machine: Machine) -> str:
    run, results = machine.train("offload", "--cpu-offload"), machine.folder / "results"
    machine.arcring("train --eval-only", "--out-dir", str(run), "--results-dir", str(results))
    again, first = (json.loads((each / "eval/submission.json").read_text()) for each in (results, run / "results"))
    if not again or again != first:
        raise Failed("--eval-only gave other answers than the end of training")
    return f"{len(again)} tasks, answered as at the end of training"


def _graphs(machine: Machine) -> str:
    figures = machine.bench("generate --precision float32 --no-tf32 --sample 1", "--repeats 1 --decoder-layers 4")
    if machine.device == "cuda" and not figures["CUDA graphs captured"]["value"]:
        raise Failed("no answer was long enough for a CUDA graph, so none was checked")
    return ", ".join(f"{name} {each['value']:.3g}" for name, each in figures.items() if name.startswith("speed"))


def _step_speed(machine: Machine) -> str:
    figures = machine.bench("step --against", "--config gpu --precision bfloat16 --repeats 20")
    preparing = figures["preparing a batch as a share of a step"]["value"]
    return f"{machine.judge_speed(figures['share of the peak'])}; preparing a batch takes {preparing:.2g} of a step"


def _attention_speed(machine: Machine) -> str:
    figures = machine.bench("attention --parts batches", "--config gpu --precision bfloat16 --repeats 10")
    return machine.judge_speed(next(each for name, each in figures.items() if "efficiency" in name))


EXACT = "--precision float32 --no-tf32"
RECIPE = "--optimizer normuon --task-embedding --task-modulation --task-gates --upright-share 0.3 --objects --copy-head"
CHECKS: dict[str, tuple[Callable[[Machine], str], float]] = {  # With the most seconds that each may take.
    "kernels": (lambda machine: machine.python("-m", "arcring.bench.kernel_check", machine.device), 60),
    "parity-float32": (_parity(f"{EXACT} {RECIPE} --fsdp-unit-size 1 --grad-accum 2 --layout zigzag"), 60),
    "parity-bfloat16": (_parity("--precision bfloat16 --no-cpu-offload --recompute block --task-embedding"), 60),
    "parity-empty": (_parity(f"{EXACT} --context-pairs 0 --batch-size 1 --ring-size 1"), 60),
    "offload": (_train_with_offload, 75),
    "no-offload": (_train_without_offload, 75),
    "resume": (_resume, 100),
    "evaluate": (_evaluate, 75),
    "graphs": (_graphs, 60),
    "step-speed": (_step_speed, 150),
    "attention-speed": (_attention_speed, 75),
    "compile": (_parity("--compile --steps 2"), 150),
}


def run_checks(machine: Machine, checks: Mapping[str, tuple[Callable[[Machine], str], float]], seconds: float) -> int:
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
    print(f"{machine.ranks} x {machine.name}, torch {torch.__version__}")
    checks = {name: CHECKS[name] for name in options.only or CHECKS}
    if failures := run_checks(machine, checks, options.seconds):
        print(f"{failures} of {len(checks)} checks failed. Their logs are in {machine.folder}.")
        return 1
    shutil.rmtree(machine.folder)
    print(f"All {len(checks)} checks passed.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
