"""The checks of launch/gpu-check.sh. Each runs the real commands in new processes, so a crash spoils no other."""

import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch
import tyro

from arcring.attention.check import TOLERANCE, check_kernels, ring_error
from arcring.attention.kernels import candidates
from arcring.checkpoint import open_checkpoint
from arcring.config.settings import require
from arcring.errors import ArcringError, UserError
from arcring.runtime.device import compute_dtype
from arcring.telemetry.records import EVENTS_FILE, METRICS_FILE, Record, read_records, read_status

TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1"  # Offline, the host's name may not resolve.
SMALL_DATA = "--train-data arc1:train@max_side=10 --eval-data arc1:eval@max_side=10 --max-side 10"
TINY = f"--config tiny {SMALL_DATA}"
MINUTES = {"gpu-20": 0.4, "arc2": 0.25, "gpu": 0.2}
EVALUATED_TASKS = 4
REHEARSAL = (
    f"{SMALL_DATA} --encoder-layers 1 --decoder-layers 1 --width 32 --heads 2 --head-dim 16 --feed-forward-width 32 "
    "--batch-size 8 --warmup-steps 2 --views 2 --rescore-views 1 --task-networks 1 --no-compile --steps 30"
)
STEPS_TO_WARM_UP = 5
PEAK_SHARE, SHARE_OF_FLASH = 0.4, 0.95
"""The least speeds of a step and of attention on an H100."""
MEMORY_RATIOS = (0.9, 1.5)
# A run survives each of these, at a fraction of its speed.
FALLBACKS = re.compile(r"^.*(Using the slower|without CUDA graphs|dynamo hit config\.).*$", re.MULTILINE)
STEPS = 12
TRAINING = f"{TINY} --dropout 0.1 --lr-schedule constant --ema-decay 0.9 --eval-max-tasks 4 --deterministic"
NO_EVALUATION = "--eval-freq 0 --test-epochs 0"


class Failed(Exception):
    """Why a check failed, in one line."""


@dataclass
class Machine:
    device: str
    ranks: int
    folder: Path
    name: str = "cpu"
    deadline: float = math.inf
    log: Path = Path()

    def python(self, *arguments: str, watch: Callable[[], None] = lambda: None) -> str:
        """The last line of a program's output. All of it goes to the check's log. `watch` is called while it runs."""
        seconds = self.deadline - time.monotonic()
        if seconds <= 0:
            raise Failed("no time was left")
        # Files, since a pipe stays open for as long as any grandchild lives. A killed torchrun's ranks die with it.
        with self.log.open("a") as log, tempfile.TemporaryFile("w+") as output:
            print("python", *arguments, file=log, flush=True)
            process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=log)
            try:
                while (status := process.poll()) is None and time.monotonic() < self.deadline:
                    watch()
                    time.sleep(0.05)
            finally:
                process.kill()
                process.wait()
            output.seek(0)
            log.write(text := output.read())
        if status is None:
            raise Failed(f"timed out after {seconds:.0f} s")
        if status:
            lines = self.log.read_text(errors="replace").splitlines()
            causes = [line for line in lines if "error: " in line.lower() and "ChildFailedError" not in line]
            raise Failed(f"exit status {status}: {(causes or lines)[0 if causes else -1].strip()}")
        return text.strip().rpartition("\n")[2]

    def arcring(
        self, words: str, *more: str, ranks: int | None = None, watch: Callable[[], None] = lambda: None
    ) -> str:
        ranks = ranks or self.ranks
        launcher = [*TORCHRUN.split(), f"--nproc-per-node={ranks}"] if ranks > 1 else []
        return self.python(*launcher, "-m", "arcring", *words.split(), *more, "--device", self.device, watch=watch)

    def bench(self, words: str, on_gpu: str) -> dict[str, dict[str, Any]]:
        """A benchmark's results by name. `on_gpu` sets its size, except in a rehearsal."""
        size = on_gpu if self.device == "cuda" else f"{TINY} --repeats 1"
        report = json.loads(self.arcring(f"bench {words} --ranks 1 --json {size}", ranks=1))
        return {result["name"]: result for result in report["figures"]}

    def require_speed(self, details: str, value: float, target: float) -> str:
        """The targets were set for an H100. Elsewhere the speed is only reported."""
        if "H100" in self.name and not value >= target:
            raise Failed(f"{details}; the target is {target}")
        return details


def logged(run: Path, kind: str) -> list[Record]:
    path = run / METRICS_FILE
    return [record for record in (read_records(path) if path.exists() else []) if record["kind"] == kind]


def train_stop_resume_evaluate(preset: str, machine: Machine) -> str:
    run = machine.folder / preset

    def stop_after_the_first_step() -> None:
        if (run / METRICS_FILE).exists() and (run / METRICS_FILE).stat().st_size and _state(run) == "running":
            (run / "STOP").touch()

    machine.arcring(
        _command(preset, machine), "--out-dir", str(run), ranks=_ranks(preset), watch=stop_after_the_first_step
    )
    before = logged(run, "train")
    if _state(run) != "stopped":
        raise Failed(f"the run was told to stop, but its state is {_state(run)}")
    (run / "STOP").unlink(missing_ok=True)  # It may have been made again while the run was ending.
    machine.arcring(_command(preset, machine), "--out-dir", str(run), ranks=_ranks(preset))
    steps, evaluations = logged(run, "train"), logged(run, "evaluation")
    if steps[: len(before)] != before or [each["step"] for each in steps] != list(range(1, len(steps) + 1)):
        raise Failed(f"the run did not go on from step {len(before)}, where it had stopped")
    if _state(run) != "finished" or not evaluations:
        raise Failed("the resumed run did not finish with an evaluation")
    if skipped := [each["step"] for each in steps if each["skipped"]]:
        raise Failed(f"the gradient was not finite in step {skipped[0]}")
    first, last = steps[0]["loss"], fmean(each["loss"] for each in steps[-3:])
    if not last < first:
        raise Failed(f"the loss did not fall in {len(steps)} steps: {first:.3f} to {last:.3f}")
    answered, graphs = json.loads((run / "results/eval/submission.json").read_text()), evaluations[-1]["cuda_graphs"]
    if len(answered) != EVALUATED_TASKS:
        raise Failed(f"{len(answered)} of {EVALUATED_TASKS} tasks were answered")
    if fallback := FALLBACKS.search(machine.log.read_text(errors="replace")):
        raise Failed(fallback[0].strip())
    return (
        f"stopped at step {len(before)} and resumed to {len(steps)}; loss {first:.2f} to {last:.2f}; "
        f"{_speed(run)[1]}; {len(answered)} tasks answered with {graphs} CUDA graphs"
    )


def step_speed(machine: Machine) -> str:
    share, details = _speed(_finished("gpu-20", machine))
    return machine.require_speed(f"gpu-20: {details}", share, PEAK_SHARE)


def dry_run(machine: Machine) -> str:
    steps = logged(_finished("gpu-20", machine), "train")
    command = f"{_command('gpu-20', machine)} --dry-run --json"
    plan = json.loads(machine.arcring(command, "--out-dir", str(machine.folder / "dry-run"), ranks=1))
    foretold, peak = plan["peak_memory_bytes"], max(each["memory_peak"] for each in steps)
    details = (
        f"gpu-20: foretold {foretold / 2**30:.2f} GiB and {plan['steps']} steps; "
        f"logged {peak / 2**30:.2f} GiB and {len(steps)} steps"
    )
    low, high = MEMORY_RATIOS
    if not low <= foretold / peak <= high:
        raise Failed(f"{details}; the memory must be {low} to {high} times the logged")
    return details


def _command(preset: str, machine: Machine) -> str:
    size = f"--train-minutes {MINUTES[preset]}" if machine.device == "cuda" else REHEARSAL
    return f"train --config {preset} {size} --eval-max-tasks {EVALUATED_TASKS} --log-every-steps 1"


def _ranks(preset: str) -> int | None:
    return 1 if preset == "gpu-20" else None


def _state(run: Path) -> str | None:
    return (read_status(run) or {}).get("state")


def _finished(preset: str, machine: Machine) -> Path:
    """The run of that preset's check, which is made now if the check was not chosen."""
    run = machine.folder / preset
    if not run.exists():
        train_stop_resume_evaluate(preset, machine)
    if len(logged(run, "train")) < 2 or _state(run) != "finished":
        raise Failed(f"the run of the check {preset} did not finish")
    return run


def _speed(run: Path) -> tuple[float, str]:
    """The share of the peak, and a description. The first steps of each launch compile, and are left out."""
    steps = logged(run, "train")
    resumed_at = next(each["step"] for each in read_records(run / EVENTS_FILE) if each["event"] == "resume")
    pairs = list(pairwise(steps[resumed_at + STEPS_TO_WARM_UP :])) or [(steps[-2], steps[-1])]
    seconds = [later["elapsed_s"] - earlier["elapsed_s"] for earlier, later in pairs]
    timed = [later for _, later in pairs]
    share, tokens = (fmean([each[key] for each in timed], seconds) for key in ("peak_share", "tokens_per_s"))
    return share, (
        f"{share:.2f} of the peak, {tokens:,.0f} tokens/s, "
        f"time_data {1000 * fmean(each['time_data'] for each in timed):.1f} of {1000 * fmean(seconds):.0f} ms a step"
    )


def kernels(machine: Machine) -> str:
    return machine.python("-c", f"from arcring.bench.gpu_check import compare_kernels as run; run({machine.device!r})")


def compare_kernels(name: str) -> None:
    """A ring of 4 in one process, against dense float64 attention."""
    device = torch.empty(0, device=name).device
    dtypes, head_dims = [torch.float32], [32]
    if device.type == "cuda":
        dtypes += {torch.float16, compute_dtype("auto", device)} - {torch.float32}
        head_dims += [20, 64]
    faults, worst, kernels = [], 0.0, set()
    for dtype, head_dim in product(dtypes, head_dims):
        best, used = candidates(device, dtype, head_dim)[0].name, check_kernels(device, dtype, head_dim)
        kernels.add(used)
        if used != best:
            faults.append(f"{best} was dropped for {dtype} heads of {head_dim}")
        for kind in "contiguous", "zigzag", "balanced":
            error = ring_error(device, dtype, ring_size=4, kind=kind, head_dim=head_dim)
            print(f"{used}, {dtype}, heads of {head_dim}, {kind}: {error:.2g}", flush=True)
            worst = max(worst, error / TOLERANCE[dtype])
            if not error <= TOLERANCE[dtype]:
                faults.append(f"{used} is off by {error:.2g} for {dtype} heads of {head_dim}, {kind}")
    if faults:
        sys.exit(f"{faults[0]} ({len(faults)} faults in all)")
    print(f"{', '.join(sorted(kernels))}: errors at most {worst:.2g} of the tolerance")


def parity(flags: str, machine: Machine) -> str:
    report = json.loads(machine.arcring(f"parity {TINY} {flags} --json"))
    return f"largest difference {max(report['loss'], *report['gradients'].values()):.1e} of {report['tolerance']:g}"


def pretrained(kind: str, flags: str, machine: Machine) -> str:
    """A small model with random weights stands in for a pretrained one, since there may be no network."""
    import tokenizers
    import transformers

    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64}
    t5 = {"d_ff": 256, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    own = t5 if kind == "t5" else {"intermediate_size": 256}
    config, folder = transformers.AutoConfig.for_model(kind, **sizes, **own), machine.folder / kind
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    transformers.logging.disable_progress_bar()
    auto.from_config(config).save_pretrained(folder)
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
    return parity(f"--pretrained {folder} --steps 2 {flags}", machine)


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
    return machine.require_speed(f"{result['name']}: {result['value']:.3g}", result["value"], SHARE_OF_FLASH)


def _train(machine: Machine, name: str, flags: str, steps: int = STEPS) -> Path:
    """A finished run is not trained again, so checks can share one and still run alone."""
    run = machine.folder / name
    if len(_losses(run)) < steps:
        machine.arcring(f"train {TRAINING} {flags} --steps {steps}", "--out-dir", str(run))
    return run


def _losses(run: Path) -> list[float]:
    return [record["loss"] for record in logged(run, "train")]


Check = tuple[Callable[[Machine], str], float]  # With the most seconds that it may take.

EXACT = "--precision float32 --no-tf32"
BFLOAT16 = "--precision bfloat16 --no-cpu-offload --recompute block --task-embedding"
RECIPE = "--optimizer normuon --task-embedding --task-modulation --task-gates --upright-share 0.3 --objects --copy-head"
CHECKS: dict[str, Check] = {  # The most telling first, since time may run out.
    "gpu-20": (partial(train_stop_resume_evaluate, "gpu-20"), 240),
    "step-speed": (step_speed, 240),
    "kernels": (kernels, 60),
    "arc2": (partial(train_stop_resume_evaluate, "arc2"), 240),
    "parity-float32": (
        partial(parity, f"{EXACT} {RECIPE} --fsdp-unit-size 1 --grad-accum 2 --layout zigzag"),
        60,
    ),
    "dry-run": (dry_run, 240),
    "graphs": (graphs, 60),
    "gpu": (partial(train_stop_resume_evaluate, "gpu"), 180),
    "offload": (with_offload, 75),
    "resume": (resume, 100),
    "compile": (partial(parity, "--compile --steps 2"), 150),
    "parity-bfloat16": (partial(parity, BFLOAT16), 60),
    "parity-empty": (partial(parity, f"{EXACT} --context-pairs 0 --batch-size 1 --ring-size 1"), 60),
    "pretrained-llama": (partial(pretrained, "llama", "--lora-rank 4 --precision bfloat16 --recompute block"), 75),
    "pretrained-t5": (partial(pretrained, "t5", f"{EXACT} --layout zigzag --batch-size 4"), 75),
    "no-offload": (without_offload, 75),
    "evaluate": (evaluate, 75),
    "attention-speed": (attention_speed, 75),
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
    if not options.only and not (find_spec("transformers") and find_spec("peft")):
        print("The checks of pretrained models are left out, since the `transformers` extra is not installed.")
        checks = {name: check for name, check in checks.items() if not name.startswith("pretrained")}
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
