"""Small generated tasks."""

import json

import numpy as np

from arcring.tasks.task import Pair, Task, TaskSet


def random_grid(rng, largest=4):
    return rng.integers(0, 10, rng.integers(1, largest + 1, 2), dtype=np.uint8)


def random_tasks(count, seed=0, demos=3, largest=4, rule=None, prefix="task", families=1):
    """Tasks whose outputs follow `rule`, or are as random as their inputs."""
    rng = np.random.default_rng(seed)

    def pair():
        grid = random_grid(rng, largest)
        while grid.size < 4:  # Smaller inputs recur by chance, and would count as leaks.
            grid = random_grid(rng, largest)
        return Pair(grid, np.ascontiguousarray(rule(grid)) if rule else random_grid(rng, largest))

    return TaskSet.from_tasks(
        Task(f"{prefix}{number:03}", [pair() for _ in range(demos)], [pair()], f"family{number % families}")
        for number in range(count)
    )


def write_tasks(tasks, folder):
    def plain(pairs):
        return [{"input": pair.input.tolist(), "output": pair.output.tolist()} for pair in pairs]

    for task in tasks:
        (folder / task.family).mkdir(parents=True, exist_ok=True)
        content = {"train": plain(task.demos), "test": plain(task.tests)}
        (folder / task.family / f"{task.id}.json").write_text(json.dumps(content))
    return str(folder)
