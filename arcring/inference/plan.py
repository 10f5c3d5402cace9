"""The test inputs of a set of tasks as batches of work, and the results as candidates. Nothing here knows of ranks."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from arcring.config.settings import InferenceSettings
from arcring.data.episodes import NULL_TASK_ROW, SIZE_TOKENS, Episode, query_episodes
from arcring.errors import ArcringError
from arcring.inference.decoding import generate
from arcring.inference.graphs import Repeater
from arcring.inference.journal import Results
from arcring.inference.loading import LoadedModel
from arcring.inference.packed import CancelCheck
from arcring.inference.rescoring import log_probabilities
from arcring.inference.voting import Ranking, Vote, as_grid, as_text, count_votes, merge, rank
from arcring.inference.work_queue import WorkItem
from arcring.model.transformer import Transformer
from arcring.tasks.task import Grid, Task, TaskSet

ROUNDS = (1, 8)
"""Every test input gets this many views before any gets more, so that work cut short is spread evenly."""
CPU_BATCH_BYTES = 256 << 20
GPU_BATCH_SHARE = 1 / 8

Candidates = dict[str, list[list[Grid]]]
"""For each task and test input, the distinct grids, best first."""


class Views(NamedTuple):
    """One test input's episodes for one copy of its task, augmented or upright, by the keys of their results."""

    generation: dict[str, Episode]
    rescoring: dict[str, Episode]

    def votes(self, results: Results) -> list[Vote]:
        return [Vote(*results[key]) for key in self.generation if key in results]

    def ranking(self, results: Results) -> Ranking:
        scores = [results[key] for key in self.rescoring if key in results]
        shared = set.intersection(*map(set, scores)) if scores else set()
        votes = self.votes(results)
        grids = rank(votes, {grid: [view[grid] for view in scores] for grid in shared})
        return Ranking(grids, sum(vote.grid == grids[0] for vote in votes) / max(1, len(votes)))


class Row(NamedTuple):
    """An episode in a batch."""

    key: str
    episode: Episode
    tokens: int
    grids: Sequence[str] = ()
    """The candidates to rescore."""


class GenerationPlan:
    def __init__(self, loaded: LoadedModel, tasks: TaskSet, settings: InferenceSettings, name: str = "") -> None:
        """`name` keeps apart the results of two plans for the same tasks."""
        self._loaded, self._settings = loaded, settings
        self._tokens = settings.generate_tokens or default_tokens(loaded.model)
        self._by_task = {
            task.id: [
                self._views(task, pair.input, loaded.task_rows.get(key, NULL_TASK_ROW), f"{task.id}/{index}/{name}")
                for index, pair in enumerate(task.tests)
            ]
            for task, key in zip(tasks, tasks.keys, strict=True)
        }
        tests = [test for task in self._by_task.values() for test in task]
        self._all_views = [views for test in tests for views in test]
        self.keys = [key for task in self._by_task for key in self.keys_of(task)]
        self.too_large = sum(not test for test in tests)
        """Test inputs over the model's largest side."""

    def _views(self, task: Task, query: Grid, row: int, name: str) -> list[Views]:
        """The views of each copy of the task that gets any. A query that is too large gets none."""
        model, episodes = self._loaded.settings.model, self._loaded.settings.episodes
        counts = np.array([self._settings.views, self._settings.rescore_views]) * (max(query.shape) <= model.max_side)
        upright_counts = np.minimum(np.ceil(counts * model.upright_share).astype(int), (counts - 1).clip(0))
        copies = []
        for upright, shares in enumerate([counts - upright_counts, upright_counts]):
            groups = [query_episodes(task, query, share, row, model, episodes, bool(upright)) for share in shares]
            named = [
                {f"{name}{'u' * upright}{kind}{number}": episode for number, episode in enumerate(group)}
                for kind, group in zip("gr", groups, strict=True)
            ]
            copies.append(Views(*named))
        return [views for views in copies if views.generation]

    def keys_of(self, task: str) -> list[str]:
        return [key for test in self._by_task[task] for views in test for key in (*views.generation, *views.rescoring)]

    def generation_work(self) -> list[WorkItem[list[Row]]]:
        rounds: list[list[Row]] = [[] for _ in range(len(ROUNDS) + 1)]
        for views in self._all_views:
            for number, (key, episode) in enumerate(views.generation.items()):
                # Most answers are as large as their query.
                tokens = sum(episode.lengths(self._loaded.settings.model)) + SIZE_TOKENS + episode.query.size
                rounds[bisect.bisect(ROUNDS, number)].append(Row(key, episode, tokens))
        return [self._work_item(batch) for rows in rounds for batch in batches(rows, self._tokens)]

    def rescoring_work(self, results: Results) -> list[WorkItem[list[Row]]]:
        """`results` has those of generation. The first item is the views with nothing to decide, and costs nothing."""
        rows, settled = [], []
        for views in self._all_views:
            leaders = list(count_votes(views.votes(results)))[: self._settings.rescore_candidates]
            for key, episode in views.rescoring.items():
                read, prompt = episode.lengths(self._loaded.settings.model)
                if len(leaders) > 1:
                    rows.append(Row(key, episode, read + sum(prompt + len(grid) for grid in leaders), leaders))
                else:
                    settled.append(Row(key, episode, 0))
        return [self._work_item(batch) for batch in (settled, *batches(rows, self._tokens)) if batch]

    def _work_item(self, batch: list[Row]) -> WorkItem[list[Row]]:
        width = self._loaded.settings.model.width
        cost = sum(row.tokens * (row.tokens + 4 * width) for row in batch)  # Attention, and the matrices.
        return WorkItem([row.key for row in batch], cost, batch)

    def generate(self, work: Sequence[list[Row]], check_cancel: CancelCheck) -> Iterator[Results]:
        repeater = Repeater(self._loaded.device)
        with self._explaining_out_of_memory():
            for batch in work:
                episodes = [row.episode for row in batch]
                answers = generate(self._loaded.model, episodes, self._tokens, check_cancel, repeater)
                yield {
                    row.key: Vote(as_text(grid), score, as_text(runner_up), margin)
                    for row, (grid, score, runner_up, margin) in zip(batch, answers, strict=True)
                }

    def rescore(self, work: Sequence[list[Row]], check_cancel: CancelCheck) -> Iterator[Results]:
        with self._explaining_out_of_memory():
            for batch in work:
                grids = [[as_grid(text) for text in row.grids] for row in batch]
                episodes = [row.episode for row in batch]
                if not any(grids):
                    yield {row.key: {} for row in batch}
                    continue
                scores = log_probabilities(self._loaded.model, episodes, grids, check_cancel)
                yield {
                    row.key: dict(zip(row.grids, each, strict=True)) for row, each in zip(batch, scores, strict=True)
                }

    def candidates(self, results: Results) -> Candidates:
        return {
            task: [[as_grid(text) for text in merge([views.ranking(results) for views in test])] for test in tests]
            for task, tests in self._by_task.items()
        }

    @contextmanager
    def _explaining_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise ArcringError(f"generation ran out of memory. Set --generate-tokens below {self._tokens}.") from None


def batches(rows: Sequence[Row], tokens: int) -> Iterator[list[Row]]:
    """Rows of similar length together, largest first, so that no batch padded to its first has more than `tokens`."""
    rest = iter(sorted(rows, key=lambda row: -row.tokens))
    for first in rest:
        yield [first, *itertools.islice(rest, max(0, tokens // first.tokens - 1))]


def default_tokens(model: Transformer) -> int:
    settings, weight = model.settings, model.feature_embedding
    cached = 2 * settings.decoder_layers * settings.heads * settings.head_dim
    passing = 4 * settings.width + 3 * settings.feed_forward_width
    room = CPU_BATCH_BYTES
    if weight.is_cuda:  # Of all its memory: what is free varies, and the batches must not.
        room = int(GPU_BATCH_SHARE * torch.cuda.get_device_properties(weight.device).total_memory)
    return room // ((cached + passing) * weight.element_size())
