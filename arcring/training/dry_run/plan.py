"""The output of a dry run."""

import json
import logging
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import timedelta

from arcring.attention import plan_layouts
from arcring.config.request import Request
from arcring.data.batches import share_out
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import Topology, World
from arcring.training.dry_run.batches import UpcomingBatches
from arcring.training.dry_run.forecast import Forecast, forecast
from arcring.training.setup import Setup, find_parent, foresee_start, prepare, run_folder

logger = logging.getLogger(__name__)

FORMAT = 1


def print_plan(request: Request, world: World, topology: Topology, stop_signal: StopSignal) -> None:
    """Collective."""
    with redirect_stdout(sys.stderr if request.launch.json else sys.stdout):  # A user's model may print.
        start = world.on_main(lambda: foresee_start(run_folder(request.launch), request.launch.rewind))
        parent = world.on_main(lambda: find_parent(request, resuming=not start.is_anew))
        setup = world.on_all_unless_stopped(
            lambda: prepare(request, start.checkpoint, parent, start.is_anew), stop_signal
        )
        upcoming = world.on_all_unless_stopped(lambda: UpcomingBatches(setup, topology), stop_signal)
        cost = forecast(setup, upcoming, world, topology, stop_signal)
    if not world.is_main:
        return
    if request.launch.json:
        about = {"format": FORMAT, "device": world.device.type, "ranks": world.size, "steps_done": setup.position.step}
        print(json.dumps(about | asdict(cost)))
    else:
        print("\n".join(f"{name:<24}{value}" for name, value in _rows(setup, upcoming, cost, topology).items()))
    if not cost.fits:
        logger.warning("this run will not fit in memory. %s", _remedy(cost))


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
        plan_layouts([each[0] for each in held], [each[1] for each in held], topology.ring_size, topology.layout)
        for share in share_out(lengths, topology, token_budget)
        for held in [sorted(lengths[place] for place in share)]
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
