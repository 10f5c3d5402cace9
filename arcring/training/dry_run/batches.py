"""The batches that a run will meet, and scaled-down ones to measure on. Nothing here communicates."""

import math
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from arcring.config.settings import ModelSettings, Settings
from arcring.data.batches import Lengths, share_out
from arcring.data.episodes import Episode
from arcring.models.family import family_of
from arcring.runtime.world import Topology
from arcring.tasks.task import Grid
from arcring.training.setup import Setup

SAMPLED_EPISODES = 10_000
MOST_RESHUFFLES = 1000
TYPICAL_AMONG = 200

Rows = NDArray[np.intp]
"""A batch, as places in the sample."""


def layer_counts(model: ModelSettings) -> NDArray[np.float64]:
    """What an encoder token and a decoder token add to a rank's load. Activation memory is proportional to the load."""
    return np.array([1 + model.encoder_layers, 1 + 1.3 * model.decoder_layers])


class UpcomingBatches:
    """A sample of the run's next micro-batches. For a short run it is all of them."""

    def __init__(self, setup: Setup, topology: Topology) -> None:
        self._setup, self._topology, self._model = setup, topology, setup.record.settings.model
        self.family = family_of(setup.record.settings)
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
        self.seconds_to_draw = (time.perf_counter() - start) / len(self.batches)
        self._loads = self.lengths @ layer_counts(self._model)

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


def fullest_pass(batches: Sequence[NDArray[np.intp]], settings: Settings, topology: Topology) -> tuple[float, int]:
    """A rank's largest load in one forward pass, and the most passes. A batch is lengths of shape (episodes, 2)."""
    load, passes = 0.0, 1
    for lengths in batches:
        shares = share_out(lengths.tolist(), topology, settings.speed.token_budget)
        loads = lengths @ layer_counts(settings.model)
        load = max(load, *(loads[share].sum() / topology.ring_size for share in shares))
        passes = max(passes, len(shares) // topology.rings)
    return load, passes
