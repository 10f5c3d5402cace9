"""The test inputs of a set of tasks as batches of work, and the results as candidates. Nothing here knows of ranks."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from arcring.config.settings import InferenceSettings
from arcring.data.episodes import NULL_TASK_ROW, SIZE_TOKENS, Episode, query_episodes
from arcring.data.tokenizer import Tokenizer
from arcring.errors import ArcringError
from arcring.inference.batching import Row, batches, buckets_for, default_tokens, expected_cells, uses_buckets
from arcring.inference.buckets import Buckets
from arcring.inference.decoding import Generated, GreedyDecoder
from arcring.inference.journal import Results
from arcring.inference.loading import LoadedModel
from arcring.inference.packed import CancelCheck
from arcring.inference.rescoring import log_probabilities
from arcring.inference.voting import Ranking, Vote, as_grid, as_text, count_votes, merge, rank
from arcring.inference.work_queue import WorkItem
from arcring.tasks.task import Grid, Task, TaskSet

ROUNDS = (1, 8)
"""Every test input gets this many views before any gets more, so that work cut short is spread evenly."""

Candidates = dict[str, list[list[Grid]]]
"""For each task and test input, the distinct grids, best first."""


class Views(NamedTuple):
    """One test input's episodes for one copy of its task, augmented or upright, by the keys of their results."""

    generation: dict[str, Episode]
    rescoring: dict[str, Episode]
    expected_cells: int

    def votes(self, results: Results) -> list[Vote]:
        return [Vote(*results[key]) for key in self.generation if results.get(key)]

    def ranking(self, results: Results) -> Ranking:
        scores = [results[key] for key in self.rescoring if results.get(key)]
        shared = set.intersection(*map(set, scores)) if scores else set()
        votes = self.votes(results)
        grids = rank(votes, {grid: [view[grid] for view in scores] for grid in shared})
        return Ranking(grids, sum(vote.grid == grids[0] for vote in votes) / max(1, len(votes)))


class GenerationPlan:
    def __init__(self, loaded: LoadedModel, tasks: TaskSet, settings: InferenceSettings, name: str = "") -> None:
        """`name` keeps apart the results of two plans for the same tasks."""
        self._loaded, self._settings = loaded, settings
        self._tokens = settings.generate_tokens or default_tokens(loaded.model, loaded.settings.model)
        self._bucketed = uses_buckets(loaded.model)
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
        self.captures = 0
        """CUDA graphs that this rank has captured."""

    def _views(self, task: Task, query: Grid, row: int, name: str) -> list[Views]:
        """The views of each copy of the task that gets any. A query that is too large gets none."""
        model, episodes = self._loaded.settings.model, self._loaded.settings.episodes
        counts = np.array([self._settings.views, self._settings.rescore_views]) * (max(query.shape) <= model.max_side)
        upright_counts = np.minimum(np.ceil(counts * model.upright_share).astype(int), (counts - 1).clip(0))
        cells = expected_cells(task, query, model.max_side) if self._bucketed else query.size
        copies = []
        for upright, shares in enumerate([counts - upright_counts, upright_counts]):
            groups = [query_episodes(task, query, share, row, model, episodes, bool(upright)) for share in shares]
            generation, rescoring = (
                {f"{name}{'u' * upright}{kind}{number}": episode for number, episode in enumerate(group)}
                for kind, group in zip("gr", groups, strict=True)
            )
            copies.append(Views(generation, rescoring, cells))
        return [views for views in copies if views.generation]

    def keys_of(self, task: str) -> list[str]:
        return [key for test in self._by_task[task] for views in test for key in (*views.generation, *views.rescoring)]

    @cached_property
    def _rounds(self) -> list[list[Row]]:
        rounds: list[list[Row]] = [[] for _ in range(len(ROUNDS) + 1)]
        for views in self._all_views:
            for number, (key, episode) in enumerate(views.generation.items()):
                read, prompt = episode.lengths(self._loaded.settings.model)
                written = prompt + SIZE_TOKENS + _viewed_cells(episode, views.expected_cells)
                rounds[bisect.bisect(ROUNDS, number)].append(Row(key, episode, read, written))
        return rounds

    @cached_property
    def buckets(self) -> Buckets:
        rows = [row for rows in self._rounds for row in rows]
        if self._bucketed and rows:
            return buckets_for(rows, self._loaded.settings.model, self._tokens)
        return Buckets(self._tokens)

    def generation_work(self) -> list[WorkItem[list[Row]]]:
        return [self._work_item(batch) for rows in self._rounds for batch in batches(rows, self.buckets)]

    def rescoring_work(self, results: Results) -> list[WorkItem[list[Row]]]:
        """`results` has those of generation. The first item is the views with nothing to decide, and costs nothing."""
        model, rows, settled = self._loaded.settings.model, [], []
        for views in self._all_views:
            leaders = list(count_votes(views.votes(results)))[: self._settings.rescore_candidates]
            for key, episode in views.rescoring.items():
                if len(leaders) > 1 and all(_fits(episode, grid, model.max_side) for grid in leaders):
                    read, prompt = episode.lengths(model)
                    written = sum(prompt + _viewed_cells(episode, len(grid)) for grid in leaders)
                    rows.append(Row(key, episode, read, written, leaders))
                else:
                    settled.append(Row(key, episode, 0, 0))
        return [self._work_item(batch) for batch in (settled, *batches(rows, Buckets(self._tokens))) if batch]

    def _work_item(self, batch: list[Row]) -> WorkItem[list[Row]]:
        width = self._loaded.settings.model.width
        cost = sum(row.tokens * (row.tokens + 4 * width) for row in batch)  # Attention, and the matrices.
        return WorkItem([row.key for row in batch], cost, batch)

    def generate(self, work: Sequence[list[Row]], check_cancel: CancelCheck) -> Iterator[Results]:
        settings = self._loaded.settings.model
        decoder = GreedyDecoder(self._loaded.model, settings, self.buckets)
        episodes = ([row.episode for row in batch] for batch in work)
        with self._explaining_out_of_memory():
            for batch, answers in zip(work, decoder.generate(episodes, check_cancel), strict=True):
                self.captures = decoder.graphs.captures
                yield {row.key: _as_vote(each, settings.max_side) for row, each in zip(batch, answers, strict=True)}

    def rescore(self, work: Sequence[list[Row]], check_cancel: CancelCheck) -> Iterator[Results]:
        model, tokenizer = self._loaded.model, Tokenizer(self._loaded.settings.model)
        queries = ([(row.episode, [as_grid(text) for text in row.grids]) for row in batch] for batch in work)
        with self._explaining_out_of_memory():
            for batch, scores in zip(work, log_probabilities(model, tokenizer, queries, check_cancel), strict=True):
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


def _as_vote(answer: Generated, max_side: int) -> Vote | None:
    """Undoing --augment may fail, or give a grid that is too large. That view then casts no vote."""
    grid, runner_up = (
        None if each is None or max(each.shape) > max_side else as_text(each)
        for each in (answer.grid, answer.runner_up)
    )
    return None if grid is None else Vote(grid, answer.log_probability, runner_up or grid, answer.margin)


def _viewed_cells(episode: Episode, cells: int) -> int:
    """About how many they are under the view. Only --augment changes that."""
    if episode.view.transform is None:
        return cells
    return cells * episode.view.apply(episode.query).size // episode.query.size


def _fits(episode: Episode, answer: str, max_side: int) -> bool:
    return episode.view.transform is None or max(episode.view.apply(as_grid(answer)).shape) <= max_side
