"""Checks of the GPU presets as they ship. They are only shorter, evaluate fewer tasks and log every step."""

import json
import re
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from arcring.bench.gpu_check.machine import SMALL_DATA, Failed, Machine, logged
from arcring.telemetry.records import EVENTS_FILE, METRICS_FILE, read_records, read_status

MINUTES = {"gpu-20": 0.4, "arc2": 0.25, "gpu": 0.2}
EVALUATED_TASKS = 4
REHEARSAL = (
    f"{SMALL_DATA} --encoder-layers 1 --decoder-layers 1 --width 32 --heads 2 --head-dim 16 --feed-forward-width 32 "
    "--batch-size 8 --warmup-steps 2 --views 2 --rescore-views 1 --task-networks 1 --no-compile --steps 30"
)
STEPS_TO_WARM_UP = 5
PEAK_SHARE = 0.4
MEMORY_RATIOS = (0.9, 1.5)
# A run survives each of these, at a fraction of its speed.
FALLBACKS = re.compile(r"^.*(Using the slower|without CUDA graphs|dynamo hit config\.).*$", re.MULTILINE)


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
