"""The time of a micro-batch and of an update, from real ones. Every function here is collective."""

import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from statistics import fmean, median
from typing import Any

import torch

from arcring.data.batches import Lengths
from arcring.data.episodes import Episode
from arcring.data.loader import default_workers
from arcring.runtime.world import World
from arcring.training.dry_run.activations import FEWEST_TOKENS
from arcring.training.dry_run.batches import UpcomingBatches
from arcring.training.trainer import Trainer

LONGEST_BATCH_S = 12.0
"""A batch that would take longer is not run. Its time is extrapolated from parts of it."""
REPEAT_FOR_S, MOST_REPEATS = 3.0, 30


def seconds_of(work: Callable[[], Any], world: World) -> float:
    """On the slowest rank."""
    world.largest(0)
    start = time.perf_counter()
    work()
    if world.device.type == "cuda":
        torch.cuda.synchronize(world.device)
    return world.largest(round(1e6 * (time.perf_counter() - start)))[0] / 1e6


def time_steps(
    trainer: Trainer, upcoming: UpcomingBatches, fits: Callable[[Lengths], bool], first_update_s: float
) -> tuple[float, float]:
    """The seconds of the run's mean micro-batch, and of an update. No batch is run unless it `fits` in memory."""
    world, (mean_flops, batches) = trainer.world, upcoming.typical()
    workers = trainer.settings.launch.data_workers
    preparers = max(1, default_workers(world) if workers is None else workers)
    updates: list[float] = []

    def lengths(episodes: list[Episode]) -> Lengths:
        return [trainer.family.tokenizer.lengths(episode) for episode in episodes]

    def run(episodes: list[Episode]) -> tuple[float, float]:
        """Their FLOPs and seconds."""
        prepared, flops = [], upcoming.flops(lengths(episodes))
        preparing = seconds_of(lambda: prepared.append(trainer.prepare(episodes)), world)
        if trainer.settings.speed.compile:  # A new size may be compiled again.
            trainer.accumulate(prepared[0], 0)
            trainer.model.zero_grad()
        computing = seconds_of(partial(trainer.accumulate, prepared[0], 0), world)
        if first_update_s < REPEAT_FOR_S:
            updates.append(seconds_of(partial(trainer.update, 0.0), world))
        trainer.model.zero_grad()
        if world.device.type == "cpu":  # The same cores do both.
            return flops, preparing + computing + drawing * flops
        return flops, max(computing, (preparing + drawing * flops) / preparers - median(updates or [0]))

    drawing = max(world.gather(upcoming.seconds_to_draw)) / mean_flops
    tokens, all_tokens = FEWEST_TOKENS * world.size, upcoming.lengths[batches[0]].sum()
    before, last = (0.0, 0.0), run(upcoming.shrunk(batches[0], tokens))

    def extrapolated(flops: float) -> float:
        slope = max(last[1] - before[1], last[1] / 10) / (last[0] - before[0])
        return last[1] + slope * (flops - last[0])

    while tokens < all_tokens:
        episodes = upcoming.shrunk(batches[0], tokens := 3 * tokens)
        flops = upcoming.flops(lengths(episodes))
        if extrapolated(flops) > LONGEST_BATCH_S or not fits(lengths(episodes)):
            return extrapolated(mean_flops), median(updates or [first_update_s])
        before, last = last if flops > 1.5 * last[0] else before, run(episodes)
    # The first batch of each size also pays for new pages of memory, so take more while they are cheap.
    repeats = min(MOST_REPEATS, int(REPEAT_FOR_S / (last[1] + median(updates or [0]))))
    again = [upcoming.episodes(rows) for rows in islice(cycle(batches[: 1 + len(batches) // 2]), repeats)]
    samples = [run(episodes) for episodes in again if fits(lengths(episodes))] or [last]
    last = fmean(flops for flops, _ in samples), fmean(seconds for _, seconds in samples)
    return last[1] * mean_flops / last[0], median(updates or [first_update_s])
