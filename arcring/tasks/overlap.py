"""What one set of tasks holds of another, found by content, under rotation and reflection too, and by id."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from arcring.tasks.task import TaskSet
from arcring.tasks.values import count, some

# ARC's ids are eight hex digits, which a generator may extend. Leading zeros make a counter instead.
_ARC_ID = re.compile(r"(?<![0-9a-z])(?!0000)[0-9a-f]{8}(?![0-9a-z])")
_COUNTER_WORDS = {"task", "puzzle", "problem", "example", "sample", "item", "row", "train", "training", "test", "eval"}
_COUNTER_WORDS |= {"evaluation", "val", "arc", "gen", "synthetic", "data", "easy", "medium", "hard"}


def found_in(tasks: TaskSet, other: TaskSet) -> dict[str, Any]:
    """How much of `tasks` occurs anywhere in `other`, as a demonstration or as a test."""
    owners, other_owners = _owners(tasks), _owners(other)
    is_test = np.zeros(len(owners), bool)
    is_test[tasks.test_pairs] = True
    inputs = np.isin(tasks.input_hashes, other.input_hashes)
    pairs = np.isin(tasks.pair_hashes, other.pair_hashes) & (tasks.shapes[:, 2] > 0)

    order = np.argsort(other.pair_hashes)
    hashes = other.pair_hashes[order]
    answered: dict[str, set[str]] = {}
    for pair in np.flatnonzero(pairs & is_test):
        wanted = tasks.pair_hashes[pair]
        holders = other_owners[order[hashes.searchsorted(wanted) : hashes.searchsorted(wanted, side="right")]]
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
    """Those of `tasks` whose id `other` gives to mostly new grids, as a generator written for that task does."""
    rows = defaultdict(list)
    for row, task_id in enumerate(tasks.ids):
        if name := _telling_name(task_id):
            rows[name].append(row)
    leaked = set()
    for other_row, task_id in enumerate(other.ids if rows else ()):
        for row in rows.get(_telling_name(task_id), ()):
            if row not in leaked:
                ours, theirs = _inputs(tasks, row), _inputs(other, other_row)
                # A revision of a task changes a pair or two, and the comparison by content reports it.
                if 2 * len(theirs & ours) < len(theirs):
                    leaked.add(row)
    return [tasks.ids[row] for row in sorted(leaked)]


def _telling_name(task_id: str) -> str:
    """What names the task in an id, or "" for one such as 7, a or task012, which unrelated sets share by chance."""
    name = task_id.lower()
    if match := _ARC_ID.search(name):
        return match[0]
    words = re.findall(r"[^\W\d_]{3,}", name)
    return name if set(words) - _COUNTER_WORDS or re.fullmatch(r"(?!0000)[0-9a-f]{9,}", name) else ""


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
    held = np.unique(np.stack([tasks.pair_hashes[alike], _owners(tasks)[alike].astype(np.uint64)], axis=1), axis=0)
    hashes, holders = np.unique(held[:, 0], return_counts=True)
    return int(np.isin(tasks.pair_hashes[tests], hashes[holders > 1]).sum())


def _owners(tasks: TaskSet) -> np.ndarray:
    """(pairs,): the task that each pair belongs to."""
    return np.repeat(np.arange(len(tasks)), np.diff(tasks.pair_starts))
