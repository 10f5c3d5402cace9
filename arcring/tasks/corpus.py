"""The pairs that a run may train on."""

import hashlib
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arcring.errors import UserError
from arcring.tasks.overlap import Exclusion, TrainedOn
from arcring.tasks.task import TaskSet


class Part(NamedTuple):
    tasks: TaskSet
    weight: float
    usable: NDArray[np.bool_]  # (pairs,)


class Corpus:
    """Weighted sets of tasks, without pairs that lack an output, are too large, or are `excluded`."""

    def __init__(
        self, sources: Sequence[tuple[TaskSet, float]], max_side: int, excluded: Exclusion | None = None
    ) -> None:
        self.parts: list[Part] = []
        self.excluded = excluded or Exclusion()
        self.too_large = self.leaked = self.idle_tasks = 0
        members = []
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
        if not len(self.members):
            raise UserError(
                f"no pair is left to train on: {self.too_large} have a grid over --max-side {max_side}, and "
                f"{self.leaked} copy the input of an evaluation test. Raise --max-side, or give other data."
            )

    def __len__(self) -> int:
        return len(self.members)

    @property
    def pairs(self) -> int:
        return sum(int(part.usable.sum()) for part in self.parts)

    @property
    def fingerprint(self) -> str:
        content = repr([(part.tasks.fingerprint, float(part.weight)) for part in self.parts])
        return hashlib.blake2b(content.encode(), digest_size=16).hexdigest()

    def cells_per_pair(self) -> NDArray[np.float64]:
        """For each member, the mean size of its usable pairs."""
        means = []
        for place, (tasks, _, usable) in enumerate(self.parts):
            cells = usable * (tasks.shapes[:, ::2].astype(np.int64) * tasks.shapes[:, 1::2]).sum(axis=1)
            rows = self.members[self.members[:, 0] == place, 1]
            total, pairs = (
                np.add.reduceat(each, tasks.pair_starts[:-1], dtype=float)[rows] for each in (cells, usable)
            )
            means.append(total / pairs)
        return np.concatenate(means)

    def task_keys(self) -> list[str]:
        return sorted({self.parts[part].tasks.keys[row] for part, row in self.members.tolist()})

    def trained_on(self) -> TrainedOn:
        return reduce(or_, (TrainedOn.of(part.tasks, part.usable) for part in self.parts))
