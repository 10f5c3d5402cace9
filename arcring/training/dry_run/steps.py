"""The batches that a run will meet, and real steps on them, which show its time and its memory."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from arcring.data.batches import Lengths, share_out
from arcring.data.episodes import Episode
from arcring.data.loader import default_workers
from arcring.models.family import family_of
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import Topology, World
from arcring.tasks.task import Grid
from arcring.training.dry_run.memory import Memory, extrapolate
from arcring.training.setup import Setup
from arcring.training.trainer import Trainer

SAMPLED_EPISODES = 10_000
MOST_RESHUFFLES = 1000
TYPICAL_AMONG = 200
FEWEST_TOKENS = 32  # For each rank.
LONGEST_BATCH_S = 12.0
"""A batch that would take longer is not run. Its time and memory are extrapolated from parts of it."""
REPEAT_FOR_S, MOST_REPEATS = 3.0, 30

Rows = NDArray[np.intp]
"""A batch, as places in the sample."""


class UpcomingBatches:
    """A sample of the run's next micro-batches. For a short run it is all of them."""

    def __init__(self, setup: Setup, topology: Topology) -> None:
        self._setup, self._topology, self.family = setup, topology, family_of(setup.record.settings)
        numbers: list[int] = []
        self.batches: list[Rows] = []
        steps_left = setup.total_steps - setup.position.step
        for span in setup.schedule.spans(setup.position.step_start, setup.position.cursor):
            self.batches.append(len(numbers) + np.arange(span.stop - span.start))
            numbers += range(span.start, span.stop)
            steps_left -= span.ends_step
            if steps_left <= 0 or len(numbers) >= SAMPLED_EPISODES:
                break
        self._numbers, start = np.array(numbers), time.perf_counter()
        self.lengths = np.array([self.family.tokenizer.lengths(setup.sampler.episode(number)) for number in numbers])
        self.seconds_to_draw = (time.perf_counter() - start) / len(numbers)
        """For one episode."""
        self._loads = self.lengths @ self.family.activations().saved

    def episodes(self, rows: Rows) -> list[Episode]:
        return [self._setup.sampler.episode(int(number)) for number in self._numbers[rows]]

    def flops(self, lengths: Lengths) -> float:
        """Those of the busiest ring."""
        shares = share_out(lengths, self._topology)
        return max(self.family.flops([lengths[place] for place in share]) for share in shares)

    def typical(self) -> tuple[float, list[Rows]]:
        """The mean FLOPs of a micro-batch, and batches in order of how near they are to that."""
        batches = self.batches[:TYPICAL_AMONG]
        flops = np.array([self.flops(self.lengths[rows].tolist()) for rows in batches])
        return flops.mean(), [batches[place] for place in np.abs(flops - flops.mean()).argsort()]

    def largest(self) -> Rows:
        return max(self.batches, key=lambda rows: self._loads[rows].sum())

    def fullest(self, count: int) -> list[Rows]:
        """Those of the next `count` micro-batches that may set the peak memory."""
        batches = self.batches[:count] + self._reshuffled(min(MOST_RESHUFFLES, (count - 1) // len(self.batches)))
        largest = sorted(batches, key=lambda rows: -self._loads[rows].sum())[:8]
        with_longest_episode = max(batches, key=lambda rows: self._loads[rows].max())
        # Under a token budget, a batch that just needs no split is fuller than a larger one.
        return [*largest, with_longest_episode, *batches[:16]]

    def _reshuffled(self, times: int) -> list[Rows]:
        """Stand-ins for the batches beyond the sample: the largest that each sampled epoch gives in other orders."""
        random, found = np.random.default_rng(0), []
        ends = 1 + np.flatnonzero(np.diff(self._numbers // self._setup.schedule.tasks))
        for epoch in np.split(np.arange(len(self._numbers)), ends) if times else ():
            size = min(len(epoch), max(map(len, self.batches[:2])))
            orders = random.permuted(np.tile(epoch.astype(np.int32), (times, 1)), axis=1)
            batches = orders[:, : len(epoch) // size * size].reshape(-1, size)
            found.append(batches[self._loads.astype(np.float32)[batches].sum(1).argmax()].astype(np.intp))
        return found

    def shrunk(self, rows: Rows, tokens: float) -> list[Episode]:
        """The batch cut to about `tokens`: those episodes in which its typical token lies, cropped if need be."""
        sizes = self.lengths[rows].sum(1)
        order = np.abs(sizes - (sizes**2).sum() / sizes.sum()).argsort(kind="stable")
        kept = order[: max(self._topology.rings, int(sizes[order].cumsum().searchsorted(tokens, "right")))]
        episodes, scale = self.episodes(rows[np.sort(kept)]), math.sqrt(tokens / sizes[kept].sum())
        return episodes if scale >= 1 else [_cropped(episode, scale) for episode in episodes]


def _cropped(episode: Episode, scale: float) -> Episode:
    def crop(grid: Grid | None) -> Grid:
        assert grid is not None
        return grid[: math.ceil(grid.shape[0] * scale), : math.ceil(grid.shape[1] * scale)].copy()

    context = [pair._replace(input=crop(pair.input), output=crop(pair.output)) for pair in episode.context]
    return episode._replace(context=context, query=crop(episode.query), answer=crop(episode.answer))


def take_steps(
    trainer: Trainer, upcoming: UpcomingBatches, memory: Memory, stop_signal: StopSignal
) -> tuple[float, float]:
    """Collective. Returns the seconds of the run's mean micro-batch and of an update. `memory` records each step.

    The steps take parts of the largest batch that double in size, for as long as they are quick and fit in memory.
    """
    world, (mean_flops, typical), largest = trainer.world, upcoming.typical(), upcoming.largest()
    seconds_to_draw = max(world.gather(upcoming.seconds_to_draw))
    workers = trainer.settings.launch.data_workers
    preparers = max(1, default_workers(world) if workers is None else workers)
    updates: list[float] = []

    def lengths(episodes: Sequence[Episode]) -> Lengths:
        return [upcoming.family.tokenizer.lengths(episode) for episode in episodes]

    def step(episodes: Sequence[Episode]) -> tuple[float, float]:
        """Returns the FLOPs and seconds of the micro-batch."""
        world.stop_if_asked(stop_signal)
        prepared = []
        preparing = seconds_of(lambda: prepared.append(trainer.prepare(episodes)), world)
        preparing += seconds_to_draw * len(episodes)
        if trainer.settings.speed.compile or not updates:  # The first pass loads kernels, and a new size may compile.
            trainer.accumulate(prepared[0], 0)
            trainer.model.zero_grad()
        computing = seconds_of(partial(trainer.accumulate, prepared[0], 0), world)
        if not updates or updates[-1] < REPEAT_FOR_S:
            updates.append(seconds_of(partial(trainer.update, 0.0), world))
        trainer.model.zero_grad()
        memory.record(lengths(episodes))
        flops = upcoming.flops(lengths(episodes))
        if world.device.type == "cpu":  # The same cores do both.
            return flops, preparing + computing
        return flops, max(computing, preparing / preparers - median(updates))

    def seconds_for(flops: float) -> float:
        last_flops, last_seconds = timed[-1]
        return extrapolate(timed, flops, least_slope=last_seconds / last_flops / 10)

    tokens = FEWEST_TOKENS * world.size
    timed = [step(upcoming.shrunk(largest, tokens))]
    while tokens < upcoming.lengths[largest].sum():
        episodes = upcoming.shrunk(largest, tokens := 2 * tokens)
        if seconds_for(upcoming.flops(lengths(episodes))) > LONGEST_BATCH_S or not memory.fits(lengths(episodes)):
            break
        timed.append(step(episodes))
    # The first batch of each size also pays for new pages of memory, so time typical ones while they are cheap.
    repeats = min(MOST_REPEATS, int(REPEAT_FOR_S / (seconds_for(mean_flops) + median(updates))))
    again = map(upcoming.episodes, islice(cycle(typical[: 1 + len(typical) // 2]), repeats))
    if samples := [step(episodes) for episodes in again if memory.fits(lengths(episodes))]:
        flops, seconds = map(fmean, zip(*samples, strict=True))
        return seconds * mean_flops / flops, median(updates)
    return seconds_for(mean_flops), median(updates)


def seconds_of(work: Callable[[], Any], world: World) -> float:
    """Collective. On the slowest rank."""
    world.largest(0)
    start = time.perf_counter()
    work()
    if world.device.type == "cuda":
        torch.cuda.synchronize(world.device)
    return world.largest(round(1e6 * (time.perf_counter() - start)))[0] / 1e6
