"""What one set of tasks holds of another, found by content, under rotation and reflection too."""

from typing import Any

import numpy as np

from arcring.tasks.task import TaskSet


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
    }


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
