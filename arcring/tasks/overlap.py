"""Finding what two sets of tasks share, keeping tests out of training, and telling which tests have leaked.

A copy of a pair is one that augmentation can undo: rotated, reflected, or with any colours but black permuted.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arcring.tasks.hashing import recoloured_hashes
from arcring.tasks.task import Pair, TaskSet
from arcring.tasks.values import count, some

Hashes = NDArray[np.uint64]
Flags = NDArray[np.bool_]

# A pair's 64-bit key has three parts: from the recoloured hash of its input, from that of the whole pair, and from the
# pair's hash in its own colours. So in sorted keys the copies of an input lie together, and among them the copies of a
# pair. Checkpoints store keys, so these widths may never change.
_BITS_BELOW_INPUT, _BITS_BELOW_PAIR = 26, 12

# ARC's ids are eight hex digits, which may be part of a longer name. With four leading zeros they are only a counter.
_ARC_ID = re.compile(r"(?<![0-9a-z])(?!0000)[0-9a-f]{8}(?![0-9a-z])")
_COUNTER_WORDS = {"task", "puzzle", "problem", "example", "sample", "item", "row", "train", "training", "test", "eval"}
_COUNTER_WORDS |= {"evaluation", "val", "arc", "gen", "synthetic", "data", "easy", "medium", "hard"}


@dataclass(frozen=True)
class Exclusion:
    """The pairs that a run never trains on. Finding them reads no solution, and checkpoints store them."""

    inputs: tuple[int, ...] = ()
    """The `input_hashes` of the evaluation tests, and of the copies of them that the training data holds."""
    recoloured_inputs: tuple[int, ...] = ()
    """The recoloured hashes of the tests' inputs. They filter the pairs that generators make."""
    demos: tuple[int, ...] = ()
    """The `_demo_hash` of each evaluation task's demonstration that has such an input. These are still trained on."""

    @classmethod
    def of(cls, evaluation: Sequence[TaskSet], training: Sequence[TaskSet]) -> "Exclusion":
        tests = _distinct(tasks.recoloured_hashes[tasks.test_pairs, 0] for tasks in evaluation)
        if not tests:
            return cls()
        copies = [(tasks, _among(tasks.recoloured_hashes[:, 0], tests)) for tasks in (*evaluation, *training)]
        # The training data may hold an evaluation task under another id, or a revision of it under the same.
        own = {
            (name, tasks.pair_hashes[pair])
            for tasks, flags in copies[: len(evaluation)]
            for pair, row in _demos(tasks, flags)
            for name in (tasks.keys[row], tasks.ids[row])
        }
        demos = {
            _demo_hash(tasks, pair, row)
            for tasks, flags in copies
            for pair, row in _demos(tasks, flags)
            if any((name, tasks.pair_hashes[pair]) in own for name in (tasks.keys[row], tasks.ids[row]))
        }
        return cls(_distinct(tasks.input_hashes[flags] for tasks, flags in copies), tests, tuple(sorted(demos)))

    def among(self, tasks: TaskSet) -> Flags:
        """(pairs,): which pairs of the training data are left out. It reads no grid, even of an older pack."""
        flags, kept = _among(tasks.input_hashes, self.inputs), set(self.demos)
        for pair, row in _demos(tasks, flags):
            flags[pair] = _demo_hash(tasks, pair, row) not in kept
        return flags

    def excludes(self, pair: Pair) -> bool:
        """Whether this pair's input is a copy of an evaluation test's."""
        return recoloured_hashes(pair)[0] in self._tests

    @cached_property
    def _tests(self) -> frozenset[int]:
        return frozenset(self.recoloured_inputs)


def _demos(tasks: TaskSet, chosen: Flags) -> list[tuple[int, int]]:
    """The chosen pairs that are demonstrations, each with its task's row."""
    pairs = np.flatnonzero(chosen & ~_is_test(tasks))
    return list(zip(pairs.tolist(), (tasks.pair_starts.searchsorted(pairs, side="right") - 1).tolist(), strict=True))


def _demo_hash(tasks: TaskSet, pair: int, row: int) -> int:
    """A hash of a demonstration and its task, so that the same pair in another task is still left out."""
    return int(tasks.pair_hashes[pair]) ^ int(tasks.keys[row][:16], 16)


class Exposure(NamedTuple):
    """What weights have seen of a set of tasks."""

    leaked_ids: list[str]
    test_inputs: int
    tasks_with_demos: int


@dataclass(frozen=True, eq=False)
class TrainedOn:
    """The pairs that weights were trained on, as one 64-bit key each."""

    keys: Hashes = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Sorted and distinct."""
    is_complete: bool = True
    """False if the weights were also trained on pairs that are not known, such as generated ones."""
    kept_out: frozenset[int] = frozenset()
    """The recoloured hashes of the inputs that were filtered out of those unknown pairs."""

    @classmethod
    def of(cls, tasks: TaskSet, chosen: Flags) -> "TrainedOn":
        return cls(np.unique(_keys(tasks)[chosen]))

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        partial = [each.kept_out for each in (self, other) if not each.is_complete]
        kept_out = frozenset.intersection(*partial) if partial else frozenset()
        return TrainedOn(np.union1d(self.keys, other.keys), not partial, kept_out)

    def can_tell(self, tasks: TaskSet) -> bool:
        """Whether `exposure` finds every test of `tasks` that has leaked."""
        return self.is_complete or self.kept_out.issuperset(tasks.recoloured_hashes[tasks.test_pairs, 0].tolist())

    def exposure(self, tasks: TaskSet) -> Exposure:
        """A test has leaked if a copy of its pair was trained on, or of its input where there is no solution.

        Some tests are a recoloured demonstration of their own task, and demonstrations may be trained on. Such a test
        has leaked only if it was seen in its own colours.
        """
        keys, is_test = _keys(tasks), _is_test(tasks)
        free_bits = np.where(tasks.shapes[:, 2] > 0, _BITS_BELOW_PAIR, _BITS_BELOW_INPUT).astype(np.uint64)
        free_bits[~is_test] = 0
        for bits in (_BITS_BELOW_PAIR, _BITS_BELOW_INPUT):
            free_bits[(free_bits == bits) & _repeats_a_demo(tasks, keys >> np.uint64(bits))] = 0
        free = (np.uint64(1) << free_bits) - np.uint64(1)
        seen = self.keys.searchsorted(keys & ~free) < self.keys.searchsorted(keys | free, side="right")
        leaked = tasks.owners[seen & is_test]
        shown = np.unique(tasks.owners[seen & ~is_test])
        return Exposure([tasks.ids[row] for row in np.unique(leaked)], len(leaked), len(shown))


def _keys(tasks: TaskSet) -> Hashes:
    keys = tasks.pair_hashes
    for hashes, bits in zip(tasks.recoloured_hashes.T[::-1], (_BITS_BELOW_PAIR, _BITS_BELOW_INPUT), strict=True):
        keys = (hashes >> bits << bits) | (keys & np.uint64((1 << bits) - 1))
    # A test that repeats a demonstration gets a key of its own, so that the demonstration does not make it leaked.
    return np.bitwise_xor(keys, _repeats_a_demo(tasks, keys))


def _distinct(hashes: Iterable[Hashes]) -> tuple[int, ...]:
    return tuple(sorted({value for each in hashes for value in each.tolist()}))


def _among(hashes: Hashes, wanted: Sequence[int]) -> Flags:
    """As np.isin, without its sorted copy of `hashes`, which may be a large mapped column."""
    if not wanted:
        return np.zeros(len(hashes), bool)
    table = np.sort(np.array(wanted, np.uint64))
    chunks = np.array_split(hashes, 1 + len(hashes) // 32768)
    return np.concatenate([table.take(table.searchsorted(chunk), mode="clip") == chunk for chunk in chunks])


def _is_test(tasks: TaskSet) -> Flags:
    flags = np.zeros(len(tasks.shapes), bool)
    flags[tasks.test_pairs] = True
    return flags


def _repeats_a_demo(tasks: TaskSet, hashes: Hashes) -> Flags:
    """(pairs,): the tests that have the hash of a demonstration of their own task."""
    is_test = _is_test(tasks)
    if not is_test.any():
        return is_test
    with_owner = hashes + tasks.owners.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)  # This mixes in the task.
    return is_test & np.isin(with_owner, with_owner[~is_test])


def found_in(tasks: TaskSet, other: TaskSet) -> dict[str, Any]:
    """How much of `tasks` has a copy anywhere in `other`, as a demonstration or as a test.

    A test that is a copy of one of its task's own demonstrations counts only in its own colours, as in `TrainedOn`.
    """
    owners, is_test = tasks.owners, _is_test(tasks)
    # The exact hashes are inverted, so that they never equal a recoloured one.
    exact = [~np.stack([each.input_hashes, each.pair_hashes], axis=1) for each in (tasks, other)]
    is_own = np.stack([_repeats_a_demo(tasks, hashes) for hashes in tasks.recoloured_hashes.T], axis=1)
    ours = np.where(is_own, exact[0], tasks.recoloured_hashes)
    theirs = np.concatenate([exact[1], other.recoloured_hashes])
    inputs = np.isin(ours[:, 0], theirs[:, 0])
    pairs = np.isin(ours[:, 1], theirs[:, 1]) & (tasks.shapes[:, 2] > 0)

    order = np.argsort(theirs[:, 1])
    hashes, their_owners = theirs[order, 1], np.tile(other.owners, 2)[order]
    answered: dict[str, set[str]] = {}
    for pair in np.flatnonzero(pairs & is_test):
        holders = their_owners[hashes.searchsorted(ours[pair, 1]) : hashes.searchsorted(ours[pair, 1], side="right")]
        answered.setdefault(tasks.ids[owners[pair]], set()).update(other.ids[holder] for holder in holders)
    return {
        "ids": len(set(tasks.ids) & set(other.ids)),
        "tasks": len(np.unique(owners[pairs | (inputs & is_test)])),
        "demo_pairs": int((pairs & ~is_test).sum()),
        "test_inputs": int((inputs & is_test).sum()),
        "test_pairs": int((pairs & is_test).sum()),
        "answered_tasks": {task_id: sorted(holders) for task_id, holders in answered.items()},
        "tasks_by_id": leaks_by_id(tasks, other),
    }


def leaks_by_id(tasks: TaskSet, other: TaskSet) -> list[str]:
    """The ids of `tasks` under which `other` has mostly new grids, as from a generator written for that task."""
    rows = defaultdict(list)
    for row, task_id in enumerate(tasks.ids):
        for name in _telling_names(task_id):
            rows[name].append(row)
    leaked: set[int] = set()
    for other_row, task_id in enumerate(other.ids if rows else ()):
        for row in {row for name in _telling_names(task_id) for row in rows.get(name, ())} - leaked:
            ours, theirs = _inputs(tasks, row), _inputs(other, other_row)
            # A revision of a task changes a pair or two, and the comparison by content reports it.
            if 2 * len(theirs & ours) < len(theirs):
                leaked.add(row)
    return [tasks.ids[row] for row in sorted(leaked)]


def _telling_names(task_id: str) -> list[str]:
    """The parts of an id that identify a task. Ids such as 7, a or task012 have none, since any set may use them."""
    name = task_id.lower()
    if arc_ids := _ARC_ID.findall(name):
        return arc_ids
    words = re.findall(r"[^\W\d_]{3,}", name)
    return [name] if set(words) - _COUNTER_WORDS or re.fullmatch(r"(?!0000)[0-9a-f]{9,}", name) else []


def _inputs(tasks: TaskSet, row: int) -> set[int]:
    return set(tasks.input_hashes[tasks.pair_starts[row] : tasks.pair_starts[row + 1]].tolist())


def describe_leak_by_id(ids: list[str], source: str, other: str) -> str:
    return (
        f"possible leak by id: {other} has other grids under the ids of {count(len(ids), 'task')} of {source}: "
        f"{some(ids)}. If one source's grids were generated from the other's tasks, as ARC-GEN's are, they share "
        "their rules. Do not train on the one and score on the other."
    )


def recurring_test_pairs(tasks: TaskSet) -> int:
    """The number of test pairs that another task of the same set also holds."""
    tests = tasks.test_pairs[tasks.shapes[tasks.test_pairs, 2] > 0]
    alike = np.flatnonzero(np.isin(tasks.pair_hashes, tasks.pair_hashes[tests]))
    held = np.unique(np.stack([tasks.pair_hashes[alike], tasks.owners[alike].astype(np.uint64)], axis=1), axis=0)
    hashes, holders = np.unique(held[:, 0], return_counts=True)
    return int(np.isin(tasks.pair_hashes[tests], hashes[holders > 1]).sum())
