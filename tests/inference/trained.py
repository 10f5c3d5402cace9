import numpy as np


def swap_task(first, second, seed, tests=2):
    """A task whose rule is to swap two of the colours 0 to 4."""
    random, colours = np.random.default_rng(seed), np.arange(5)
    colours[[first, second]] = second, first
    grids = [random.integers(0, 5, (3, 3)) for _ in range(6 + tests)]
    pairs = [{"input": grid.tolist(), "output": colours[grid].tolist()} for grid in grids]
    return {"train": pairs[:6], "test": pairs[6:]}
