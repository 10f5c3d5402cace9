"""The pairs that a run may train on."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arcring.errors import UserError
from arcring.tasks.overlap import leaks_by_id
from arcring.tasks.task import TaskSet


class Part(NamedTuple):
    tasks: TaskSet
    weight: float
    usable: NDArray[np.bool_]  # (pairs,)


class Corpus:
    """Weighted sets of tasks, without pairs that lack an output, are too large, or whose input is `excluded`."""

    def __init__(self, sources: Sequence[tuple[TaskSet, float]], max_side: int, excluded: Sequence[int] = ()) -> None:
        self.parts: list[Part] = []
        self.excluded = tuple(excluded)
        self.too_large = self.leaked = self.idle_tasks = 0
        members = []
        for tasks, weight in sources:
            solved = tasks.shapes[:, 2] > 0
            too_large = solved & (tasks.shapes.max(axis=1) > max_side)
            leaked = solved & ~too_large & among(tasks.input_hashes, self.excluded)
            usable = solved & ~too_large & ~leaked
            rows = np.flatnonzero(any_per_task(usable, tasks))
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
                f"{self.leaked} have the input of an evaluation test. Raise --max-side, or give other data."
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

    def exposure(self, tasks: TaskSet) -> dict[str, int]:
        """By content, how many of `tasks` have a demonstration among our pairs, and how many of their test inputs.

        Where some of their ids stand for other grids of ours, the result counts those too.
        """
        demos_seen = np.zeros(len(tasks.shapes), bool)
        tests_seen = np.zeros(len(tasks.test_pairs), bool)
        for part in self.parts:
            demos_seen |= np.isin(tasks.pair_hashes, part.tasks.pair_hashes[part.usable])
            tests_seen |= np.isin(tasks.input_hashes[tasks.test_pairs], part.tasks.input_hashes[part.usable])
        demos_seen[tasks.test_pairs] = False
        by_id = {task_id for part in self.parts for task_id in leaks_by_id(tasks, part.tasks)}
        return {
            "demonstrations_trained_on": int(any_per_task(demos_seen, tasks).sum()),
            "test_inputs_trained_on": int(tests_seen.sum()),
            **({"ids_trained_on": len(by_id)} if by_id else {}),
        }


def among(hashes: NDArray[np.uint64], wanted: Sequence[int]) -> NDArray[np.bool_]:
    """As np.isin, without its sorted copy of `hashes`, which may be a large mapped column."""
    if not wanted:
        return np.zeros(len(hashes), bool)
    table = np.sort(np.array(wanted, np.uint64))
    chunks = np.array_split(hashes, 1 + len(hashes) // 32768)
    return np.concatenate([table.take(table.searchsorted(chunk), mode="clip") == chunk for chunk in chunks])


def any_per_task(pair_flags: NDArray[np.bool_], tasks: TaskSet) -> NDArray[np.bool_]:
    return np.logical_or.reduceat(pair_flags, tasks.pair_starts[:-1])
