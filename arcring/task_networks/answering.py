"""From tasks to their networks' answers."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from arcring.config.settings import MAX_CONTEXT_PAIRS
from arcring.data.augmentation import COLOURS, undo_dihedral
from arcring.data.batches import CancelCheck, never_cancel
from arcring.data.episodes import fits
from arcring.models.grid.grids import NONE, Integers
from arcring.runtime.workers import map_in_workers
from arcring.task_networks.cells import (
    DIHEDRALS,
    OWN,
    WRITTEN,
    Analysis,
    Cells,
    Encoding,
    Shape,
    answer_cells,
    fit_sizes,
    viewed_shape,
    written_sources,
)
from arcring.task_networks.networks import RECIPES, Demonstrations, Recipe, TaskNetworks, train_networks
from arcring.tasks.draws import derive_seed
from arcring.tasks.task import Grid, Task

logger = logging.getLogger(__name__)

LARGEST_SIDE = 30
SIZES = 2
NETWORKS_PER_WORKER = 48
"""A worker process must have this many to train to be worth its start."""
MOST_WORKERS = 16
"""For a rank. Each holds 0.3 to 0.9 GB."""


class Query(NamedTuple):
    """A test input with one possible size of its answer."""

    test: int
    analysis: Analysis
    shape: Shape
    probability: float


class NetworkAnswer(NamedTuple):
    grid: Grid
    log_probability: float
    size_probability: float


def answer_tasks(
    tasks: Sequence[Task], count: int, seed: int, max_side: int, check_cancel: CancelCheck
) -> Iterator[tuple[Task, list[list[NetworkAnswer]]]]:
    """Each task, as it is finished, with the answers of `count` networks to each of its test inputs.

    Their operations are too small for a GPU or for several threads, so each of the rank's cores takes whole tasks.
    """
    answer = partial(_votes_or_none, count=count, seed=seed, max_side=min(max_side, LARGEST_SIDE))
    workers = min(torch.get_num_threads(), len(tasks), len(tasks) * count // NETWORKS_PER_WORKER, MOST_WORKERS)
    if workers > 1:
        return map_in_workers(answer, tasks, workers, check_cancel)
    return ((task, answer(task, check_cancel=check_cancel)) for task in tasks)


def _votes_or_none(
    task: Task, count: int, seed: int, max_side: int, check_cancel: CancelCheck = never_cancel
) -> list[list[NetworkAnswer]]:
    """A task on which a feature fails would otherwise end every resume too, and cost all other tasks their answers."""
    try:
        return network_votes(task, count, seed, max_side, check_cancel)
    except (ArithmeticError, LookupError, ValueError):
        logger.warning("The task networks failed on %s, so the model answers it alone.", task.id, exc_info=True)
        return [[] for _ in task.tests]


def network_votes(
    task: Task, count: int, seed: int, max_side: int, check_cancel: CancelCheck = never_cancel
) -> list[list[NetworkAnswer]]:
    """For each test input, the answers of `count` networks. There are none if no size fits the demonstrations."""
    pairs = [pair for pair in task.demos if fits(pair, max_side)][:MAX_CONTEXT_PAIRS]
    inputs, outputs = [Analysis(pair.input) for pair in pairs], [each for _, each in pairs if each is not None]
    queries = []
    for test, pair in enumerate(task.tests if pairs else ()):
        check_cancel()
        if fits(pair, max_side):
            analysis = Analysis(pair.input)
            sizes = fit_sizes(inputs, [(len(each), len(each.T)) for each in outputs], analysis, max_side)
            queries += [Query(test, analysis, *size) for size in islice(sizes.items(), SIZES)]
    votes: list[list[NetworkAnswer]] = [[] for _ in task.tests]
    if not queries:
        return votes
    demos = Demonstrations.of(inputs, outputs)
    for first in range(0, count, len(RECIPES)):
        recipes, generator = RECIPES[: count - first], torch.Generator()
        networks = train_networks(demos, recipes, generator.manual_seed(derive_seed(seed, first)), check_cancel)
        for query in queries:
            cells, sources = answer_cells(query.analysis, query.shape), written_sources(query.shape)
            for number, recipe in enumerate(recipes):
                check_cancel()
                probabilities = decode(networks, number, recipe, demos.encoding, cells, sources)
                votes[query.test].append(_vote(probabilities, recipe, query))
    return votes


@torch.no_grad()
def decode(
    networks: TaskNetworks, number: int, recipe: Recipe, encoding: Encoding, cells: Cells, sources: Integers
) -> np.ndarray:
    """(8, cells, COLOURS): one network's probabilities under its views, each cell given the likeliest before it.

    All cells are predicted at once from a first guess, and then again wherever a cell that they read has changed. A
    cell reads only earlier ones, so that ends with the result of greedy decoding.
    """
    colours, counts = (each.reshape(-1, each.shape[-1]) for each in cells)
    sources = sources.reshape(len(colours), -1)
    answer, probabilities = np.append(colours[:, OWN], np.uint8(NONE)), np.zeros((len(colours), COLOURS), np.float32)
    due = np.flatnonzero(np.isin(np.arange(DIHEDRALS), recipe.dihedrals).repeat(cells.colours.shape[1]))
    while len(due):
        chosen = Cells(colours[due], counts[due])
        chosen.colours[:, -len(WRITTEN) :] = answer[sources[due]]
        logits = networks.one_network(
            number, torch.from_numpy(encoding(chosen)).int(), torch.from_numpy(chosen.colours)
        )
        probabilities[due], changed = logits.softmax(1).numpy(), np.zeros(len(answer), bool)
        best = probabilities[due].argmax(1)
        changed[due], answer[due] = recipe.is_causal & (best != answer[due]), best
        due = np.flatnonzero(changed[sources].any(1))
    return probabilities.reshape(DIHEDRALS, -1, COLOURS)


def _vote(probabilities: np.ndarray, recipe: Recipe, query: Query) -> NetworkAnswer:
    views = [
        undo_dihedral(probabilities[view].reshape(*viewed_shape(query.shape, view), COLOURS), view)
        for view in recipe.dihedrals
    ]
    mean = np.mean(views, 0)
    return NetworkAnswer(mean.argmax(2).astype(np.uint8), float(np.log(mean.max(2)).sum()), query.probability)
