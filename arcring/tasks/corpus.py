"""The pairs that a run may train on."""

import hashlib
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arcring.errors import UserError
from arcring.tasks.draws import derive_seed
from arcring.tasks.hashing import task_digest
from arcring.tasks.overlap import Exclusion, TrainedOn
from arcring.tasks.sources import TaskGenerator
from arcring.tasks.task import Pair, TaskSet

TASKS_PER_GENERATOR = 1000
"""A generator counts as this many tasks, both in the length of an epoch and when sources are mixed."""
_ATTEMPTS, _SAMPLES = 1000, 16


class Part(NamedTuple):
    tasks: TaskSet
    weight: float
    usable: NDArray[np.bool_]  # (pairs,)


class Corpus:
    """Weighted sets of tasks, and generators, without pairs that lack an output, are too large, or are `excluded`."""

    def __init__(
        self,
        sources: Sequence[tuple[TaskSet, float]],
        max_side: int,
        excluded: Exclusion | None = None,
        generators: Sequence[TaskGenerator] = (),
        names: Sequence[str] = (),
    ) -> None:
        """`names` are those of the sources and then of the generators. Metrics use them only if there are several."""
        self.generators, self.max_side = generators, max_side
        self.names = names if len(names) > 1 else [""] * (len(sources) + len(generators))
        self.parts: list[Part] = []
        self.excluded = excluded or Exclusion()
        self.too_large = self.leaked = self.idle_tasks = 0
        members = [np.zeros((0, 2), np.intp)]
        for tasks, weight in sources:
            solved = tasks.shapes[:, 2] > 0
            too_large = solved & (tasks.shapes.max(axis=1) > max_side)
            leaked = solved & ~too_large & self.excluded.among(tasks)
            usable = solved & ~too_large & ~leaked
            rows = np.flatnonzero(np.logical_or.reduceat(usable, tasks.pair_starts[:-1]))
            members.append(np.stack([np.full_like(rows, len(self.parts)), rows], axis=1))
            self.parts.append(Part(tasks, weight, usable))
            self.too_large += int(too_large.sum())
            self.leaked += int(leaked.sum())
            self.idle_tasks += len(tasks) - len(rows)
        self.members = np.concatenate(members)
        """(tasks, 2): the part of each task that has a usable pair, and its row there."""
        if not len(self):
            raise UserError(
                f"no pair is left to train on: {self.too_large} have a grid over --max-side {max_side}, and "
                f"{self.leaked} copy the input of an evaluation test. Raise --max-side, or give other data."
            )
        self._samples = [self._sample(generator) for generator in generators]

    def __len__(self) -> int:
        """The number of tasks to draw from: the `members`, followed by TASKS_PER_GENERATOR for each generator."""
        return len(self.members) + TASKS_PER_GENERATOR * len(self.generators)

    def describe(self) -> str:
        stored = [f"{self.pairs:,} pairs of {len(self.members):,} tasks"] if self.parts else []
        return " and ".join(stored + [f"new tasks from {each.source.location}" for each in self.generators])

    def generate(self, generator: TaskGenerator, *seed: int | str) -> list[Pair]:
        """The usable pairs of a new task. A task that has none is drawn again."""
        for attempt in range(_ATTEMPTS):
            pairs = generator.pairs(derive_seed("generator", *seed, attempt))
            small = [pair for pair in pairs if all(grid is None or max(grid.shape) <= self.max_side for grid in pair)]
            if usable := [pair for pair in small if not self.excluded.excludes(pair)]:
                return usable
        raise UserError(
            f"{generator.source.location} gave {_ATTEMPTS:,} tasks in a row with no pair to train on. Each pair has a "
            f"grid over --max-side {self.max_side} or the source's max_side, or copies the input of an evaluation "
            "test. Raise the limit, or generate other grids."
        )

    def _sample(self, generator: TaskGenerator) -> list[Pair]:
        """A few fixed draws, for the fingerprint and the sizes. They are drawn twice to check that they repeat."""
        first, second = (
            [pair for number in range(_SAMPLES) for pair in self.generate(generator, "sample", number)]
            for _ in range(2)
        )
        if task_digest("", first, ()) != task_digest("", second, ()):
            raise UserError(
                f"{generator.source.location} gave two different tasks for one seed. Draw every random number from "
                "its argument, and keep no state between calls."
            )
        return first

    def weights(self, small_task_bias: float) -> NDArray[np.float64]:
        """(len(self),): how often each task is drawn, relative to the others."""
        stored = np.array([part.weight for part in self.parts], float)[self.members[:, 0]]
        generated = np.repeat([each.source.weight or 1.0 for each in self.generators], TASKS_PER_GENERATOR)
        weights = np.concatenate([stored, generated])
        return weights * self._cells_per_pair() ** -small_task_bias if small_task_bias else weights

    @property
    def pairs(self) -> int:
        return sum(int(part.usable.sum()) for part in self.parts)

    @property
    def fingerprint(self) -> str:
        """A hash of the stored tasks, then `+` and a hash for each generator. The first needs no user's code."""
        content = repr([(part.tasks.fingerprint, float(part.weight)) for part in self.parts])
        generated = [
            task_digest(repr(generator.source.weight or 1.0), sample, ()).hex()
            for generator, sample in zip(self.generators, self._samples, strict=True)
        ]
        return "+".join([hashlib.blake2b(content.encode(), digest_size=16).hexdigest(), *generated])

    def _cells_per_pair(self) -> NDArray[np.float64]:
        """For each task, the mean size of its usable pairs."""
        means = []
        for place, (tasks, _, usable) in enumerate(self.parts):
            cells = usable * (tasks.shapes[:, ::2].astype(np.int64) * tasks.shapes[:, 1::2]).sum(axis=1)
            rows = self.members[self.members[:, 0] == place, 1]
            total, pairs = (
                np.add.reduceat(each, tasks.pair_starts[:-1], dtype=float)[rows] for each in (cells, usable)
            )
            means.append(total / pairs)
        for sample in self._samples:
            total = sum(grid.size for pair in sample for grid in pair if grid is not None)
            means.append(np.full(TASKS_PER_GENERATOR, total / len(sample)))
        return np.concatenate(means)

    def task_keys(self) -> list[str]:
        return sorted({self.parts[part].tasks.keys[row] for part, row in self.members.tolist()})

    def trained_on(self) -> TrainedOn:
        generated = TrainedOn(is_complete=False, kept_out=frozenset(self.excluded.recoloured_inputs))
        stored = (TrainedOn.of(part.tasks, part.usable) for part in self.parts)
        return reduce(or_, stored, generated if self.generators else TrainedOn())
