"""The counts and the length distribution of a set of tasks."""

from typing import Any

import numpy as np

from arcring.tasks.overlap import recurring_test_pairs
from arcring.tasks.task import TaskSet

QUANTILES = {"min": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


def summarise(tasks: TaskSet) -> dict[str, Any]:
    shapes = tasks.shapes.astype(np.int64)
    pair_cells = shapes[:, 0] * shapes[:, 1] + shapes[:, 2] * shapes[:, 3]
    demo_cells = pair_cells.copy()
    demo_cells[tasks.test_pairs] = 0
    starts = tasks.pair_starts[:-1]
    return {
        "tasks": len(tasks),
        "demo_pairs": int(tasks.demo_counts.sum()),
        "test_inputs": len(tasks.test_pairs),
        "test_outputs": int(np.count_nonzero(shapes[tasks.test_pairs, 2])),
        "recurring_test_pairs": recurring_test_pairs(tasks),
        "families": len(set(tasks.families) - {""}),
        "fingerprint": tasks.fingerprint,
        "lengths": {
            "demo_pairs_per_task": _quantiles(tasks.demo_counts),
            "demo_cells_per_task": _quantiles(np.add.reduceat(demo_cells, starts)),
            "cells_per_pair": _quantiles(pair_cells),
            "largest_side_per_task": _quantiles(tasks.largest_sides),
        },
    }


def _quantiles(values: np.ndarray) -> dict[str, int]:
    return {name: round(float(np.quantile(values, share))) for name, share in QUANTILES.items()}
