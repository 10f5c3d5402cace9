"""`--dry-run`: the plan of a run and what it will cost, from a few real steps. Nothing is written."""

import json
import logging
import math
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace
from datetime import timedelta

from arcring.config.request import Request
from arcring.data.batches import lay_out, share_out
from arcring.runtime.device import compute_dtype
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import Topology, World
from arcring.telemetry.machine import matmul_peak
from arcring.training.capacity import peak_in_use, reset_peak
from arcring.training.dry_run.memory import Memory, Phases
from arcring.training.dry_run.steps import UpcomingBatches, take_steps
from arcring.training.schedule import Cadence, fewest_steps
from arcring.training.setup import Setup, find_parent, foresee_start, prepare, run_folder
from arcring.training.trainer import Trainer

logger = logging.getLogger(__name__)

FORMAT = 1
SMALL_EPISODE = (256, 256)
"""If a rank has no room for a step on these tokens, the model is too large to try."""
ASSUMED_PEAK_SHARE = 0.5
"""For the time of such a model."""


@dataclass(frozen=True)
class Forecast:
    parameters: int
    steps: int
    train_seconds: float
    """Of the steps that are left, without start-up, compilation, saves and evaluations."""
    peak_memory_bytes: int
    """As the last `train` line will log it."""
    memory_needed_bytes: int
    """With the save and the evaluation after that line. Of the host, if that is fuller than the GPU."""
    memory_available_bytes: int
    fits: bool
    flags_to_fit: list[str] | None
    """None if it fits, or if no flags can make it."""
    measured: bool
    """False if the model is too large to try, and the numbers are arithmetic."""


def print_plan(request: Request, world: World, topology: Topology, stop_signal: StopSignal) -> None:
    """Collective."""
    with redirect_stdout(sys.stderr if request.launch.json else sys.stdout):  # A user's model may print.
        start = world.on_main(lambda: foresee_start(run_folder(request.launch), request.launch.rewind))
        parent = world.on_main(lambda: find_parent(request, resuming=not start.is_anew))
        setup = world.on_all_unless_stopped(
            lambda: prepare(request, start.checkpoint, parent, start.is_anew), stop_signal
        )
        topology = replace(topology, token_work=setup.record.token_work)
        upcoming = world.on_all_unless_stopped(lambda: UpcomingBatches(setup, topology), stop_signal)
        cost = _forecast(setup, upcoming, world, topology, stop_signal)
    if not world.is_main:
        return
    if request.launch.json:
        about = {"format": FORMAT, "device": world.device.type, "ranks": world.size, "steps_done": setup.position.step}
        print(json.dumps(about | asdict(cost)))
    else:
        print("\n".join(f"{name:<24}{value}" for name, value in _rows(setup, upcoming, cost, topology).items()))
    if not cost.fits:
        logger.warning("this run will not fit in memory. %s", _remedy(cost))


def _forecast(
    setup: Setup, upcoming: UpcomingBatches, world: World, topology: Topology, stop_signal: StopSignal
) -> Forecast:
    settings, per_step = setup.record.settings, setup.schedule.batches_per_step
    upcoming.family.prepare_device(world.device)
    peak_flops = min(world.gather(matmul_peak(world.device, compute_dtype(settings.speed.precision, world.device))))
    memory, peak_at_start = Memory(setup, world, topology), peak_in_use(world)
    world.stop_if_asked(stop_signal)
    if measured := memory.fits([SMALL_EPISODE] * world.size, saves=True):
        trainer = Trainer(settings, world, topology, 1 + len(setup.record.task_keys))
        reset_peak(world.device)
        batch_s, update_s = take_steps(trainer, upcoming, memory, stop_signal)
    else:
        batch_s, update_s = upcoming.typical()[0] / (ASSUMED_PEAK_SHARE * peak_flops * topology.ring_size), 0.0
    step_s = float(batch_s * per_step + update_s)
    steps = _total_steps(setup, step_s)
    steps_left = max(0, steps - setup.position.step)
    batches = [upcoming.lengths[rows].tolist() for rows in upcoming.fullest(max(1, math.ceil(steps_left * per_step)))]
    logged = memory.peak(batches, _before_the_end(setup, steps, step_s * steps_left)).device
    phases = Phases(*(each.is_on for each in Cadence.all_of(settings)))._replace(saves=True)
    pairs = zip(memory.peak(batches, phases), memory.available, strict=True)
    needed, available = map(int, max(pairs, key=lambda pair: pair[0] / pair[1]))
    return Forecast(
        parameters=memory.parameters,
        steps=steps,
        train_seconds=step_s * steps_left,
        peak_memory_bytes=max(int(logged), peak_at_start),
        memory_needed_bytes=needed,
        memory_available_bytes=available,
        fits=needed <= available,
        flags_to_fit=None if needed <= available else memory.flags_to_fit(batches, phases),
        measured=measured,
    )


def _total_steps(setup: Setup, step_s: float) -> int:
    position = setup.position
    if position.timed_length is None or position.timed_length.is_fixed:
        return setup.total_steps
    (length := replace(position.timed_length)).fix(position.step, step_s)
    return max(length.steps, position.step + fewest_steps(setup.record.settings.speed.compile))


def _before_the_end(setup: Setup, steps: int, seconds: float) -> Phases:
    """What happens before the last step, and so shows in its `memory_peak`."""
    settings, position, per_epoch = setup.record.settings, setup.position, setup.schedule.steps_per_epoch
    phases = Phases(*(each.count_between(position.step, steps, per_epoch) > 0 for each in Cadence.all_of(settings)))
    saves_length = position.timed_length is not None and not position.timed_length.is_fixed
    saves_by_time = 0 < 60 * settings.saving.save_every_minutes < seconds
    return phases._replace(saves=phases.saves or saves_length or saves_by_time)


def _rows(setup: Setup, upcoming: UpcomingBatches, cost: Forecast, topology: Topology) -> dict[str, str]:
    settings, schedule, lengths = setup.record.settings, setup.schedule, upcoming.lengths
    encoder, decoder = lengths.mean(0)
    episodes = cost.steps * schedule.epoch_size / schedule.steps_per_epoch
    rows = {
        "parameters": f"{cost.parameters:,}",
        "training data": setup.sampler.corpus.describe(),
        "evaluation sets": ", ".join(f"{each.name} ({len(each.tasks)} tasks)" for each in setup.eval_sets) or "none",
        "steps": f"{cost.steps:,} ({setup.position.step:,} done), {schedule.steps_per_epoch:,} an epoch",
        "episodes a step": f"{schedule.step_size:,}",
        "tokens an episode": f"about {encoder:,.0f} encoder and {decoder:,.0f} decoder",
        "tokens in all": f"about {episodes * (encoder + decoder):.3g}",
        "FLOP in all": f"about {episodes * upcoming.family.flops(lengths.tolist()) / len(lengths):.3g}",
        "ranks": f"{topology.rings} x {topology.ring_size} (data x ring), layout {topology.layout}",
    }
    rows |= _shares(lengths[upcoming.batches[0]].tolist(), topology, settings.speed.token_budget)
    verdict = "it fits" if cost.fits else f"it does not fit. {_remedy(cost)}"
    method = "" if cost.measured else ", by arithmetic alone"
    return rows | {
        "training time": f"about {_duration(cost.train_seconds)} for the steps that are left{method}",
        "peak memory": f"about {_gib(cost.peak_memory_bytes)} on the fullest rank{method}",
        "with the last save": f"{_gib(cost.memory_needed_bytes)} of {_gib(cost.memory_available_bytes)}: {verdict}",
    }


def _shares(lengths: list[tuple[int, int]], topology: Topology, token_budget: int | None) -> dict[str, str]:
    """Each rank's tokens in each pass of the next batch."""
    layouts = [
        lay_out(sorted(lengths[place] for place in share), topology)
        for share in share_out(lengths, topology, token_budget)
    ]
    rows = {}
    for rank in range(topology.rings * topology.ring_size):
        ring, place = divmod(rank, topology.ring_size)
        passes = [
            " + ".join(f"{len(each.indices(place)):,}" for each in pair) for pair in layouts[ring :: topology.rings]
        ]
        rows[f"rank {rank}, next batch"] = f"{', then '.join(passes)} tokens (encoder + decoder)"
    return rows


def _remedy(cost: Forecast) -> str:
    if cost.flags_to_fit is None:
        return "It needs a machine with more memory, more GPUs, a smaller model or shorter episodes."
    return f"It will with {' '.join(cost.flags_to_fit)}"


def _duration(seconds: float) -> str:
    years = seconds / timedelta(days=365).total_seconds()
    return f"{years:.3g} years" if years > 10 else str(timedelta(seconds=round(seconds)))


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
