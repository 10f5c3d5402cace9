"""The test inputs of a set of tasks as jobs, and the jobs' results as answers. Nothing here knows of ranks."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from arcring.config.settings import EpisodeSettings, InferenceSettings
from arcring.data.episodes import NULL_TASK_ROW, SIZE_TOKENS, Episode, query_episodes
from arcring.errors import ArcringError
from arcring.inference.decoding import generate
from arcring.inference.graphs import Repeater
from arcring.inference.journal import Results
from arcring.inference.packed import CancelCheck
from arcring.inference.rescoring import log_probabilities
from arcring.inference.voting import Ballot, Ranking, as_grid, as_text, count_votes, merge, rank
from arcring.inference.work_queue import WorkItem
from arcring.model.transformer import Transformer
from arcring.tasks.submission import Submission
from arcring.tasks.task import Grid, Task, TaskSet

WAVES = (1, 8)
"""Every test input gets this many views before any gets more, so that work cut short is spread evenly."""
CPU_BATCH_BYTES = 256 << 20
GPU_BATCH_SHARE = 1 / 8


@dataclass(frozen=True)
class Answers:
    submission: Submission
    """Two attempts for every test input. One without candidates has a placeholder."""
    candidates: dict[str, list[list[Grid]]]
    """For each task and test input, the distinct grids, best first."""
    too_large: int
    """Test inputs over the model's largest side."""


class Question(NamedTuple):
    """One test input under its views, by the keys of their results."""

    views: dict[str, Episode]
    rescoring_views: dict[str, Episode]


class Item(NamedTuple):
    """A row of a batch."""

    key: str
    episode: Episode
    tokens: int
    grids: Sequence[str] = ()


class GenerationPlan:
    def __init__(
        self,
        model: Transformer,
        tasks: TaskSet,
        task_rows: Mapping[str, int],
        episodes: EpisodeSettings,
        settings: InferenceSettings,
        name: str = "",
    ) -> None:
        """`name` keeps apart the results of two exams of the same tasks."""
        self.model, self._settings = model, settings
        self._tokens = settings.generate_tokens or default_tokens(model)
        self._repeater = Repeater(model.feature_embedding.device)
        self._by_task: dict[str, list[list[Question]]] = {}
        for task, key in zip(tasks, tasks.keys, strict=True):
            row = task_rows.get(key, NULL_TASK_ROW)
            self._by_task[task.id] = [
                self._ask(task, pair.input, row, episodes, f"{task.id}/{index}/{name}")
                for index, pair in enumerate(task.tests)
            ]
        tests = [test for task in self._by_task.values() for test in task]
        self._questions = [question for test in tests for question in test]
        self.keys = [key for task in self._by_task for key in self.keys_of(task)]
        self.too_large = sum(not test for test in tests)

    def _ask(self, task: Task, query: Grid, row: int, episodes: EpisodeSettings, name: str) -> list[Question]:
        """A question for each copy of the task that gets a view, and none if the query is too large."""
        model = self.model.settings
        counts = np.array([self._settings.views, self._settings.rescore_views]) * (max(query.shape) <= model.max_side)
        upright_counts = np.minimum(np.ceil(counts * model.upright_share).astype(int), (counts - 1).clip(0))
        questions = []
        for upright, shares in enumerate([counts - upright_counts, upright_counts]):
            views = [query_episodes(task, query, share, row, model, episodes, bool(upright)) for share in shares]
            named = [
                {f"{name}{'u' * upright}{kind}{number}": episode for number, episode in enumerate(group)}
                for kind, group in zip("gr", views, strict=True)
            ]
            questions.append(Question(*named))
        return [question for question in questions if question.views]

    def keys_of(self, task: str) -> list[str]:
        questions = [question for test in self._by_task[task] for question in test]
        return [key for question in questions for key in (*question.views, *question.rescoring_views)]

    def generation_jobs(self) -> list[WorkItem]:
        waves: list[list[Item]] = [[] for _ in range(len(WAVES) + 1)]
        for question in self._questions:
            for number, (key, episode) in enumerate(question.views.items()):
                # Most answers are as large as their query.
                tokens = sum(episode.lengths(self.model.settings)) + SIZE_TOKENS + episode.query.size
                waves[bisect.bisect(WAVES, number)].append(Item(key, episode, tokens))
        return [job for wave in waves for job in self._jobs(wave, self._generate)]

    def rescoring_jobs(self, results: Results) -> list[WorkItem]:
        """What is left to do once `results` has those of the generation jobs."""
        items, settled = [], []
        for question in self._questions:
            leaders = self._leaders(question, results) if question.rescoring_views else []
            for key, episode in question.rescoring_views.items():
                read, prompt = episode.lengths(self.model.settings)
                if len(leaders) > 1:
                    items.append(Item(key, episode, read + sum(prompt + len(grid) for grid in leaders), leaders))
                else:
                    settled.append(key)
        return [WorkItem(settled, 0, lambda _: {key: {} for key in settled}), *self._jobs(items, self._rescore)]

    def answers(self, results: Results) -> Answers:
        """The best answers that `results` allows, however few they are."""
        candidates = {
            task: [[as_grid(text) for text in merge([self._rank(each, results) for each in test])] for test in tests]
            for task, tests in self._by_task.items()
        }
        return Answers(submit(candidates), candidates, self.too_large)

    def _rank(self, question: Question, results: Results) -> Ranking:
        scores = [results[key] for key in question.rescoring_views if key in results]
        shared = set.intersection(*map(set, scores)) if scores else set()
        ballots = _ballots(question, results)
        grids = rank(ballots, {grid: [view[grid] for view in scores] for grid in shared})
        return Ranking(grids, sum(ballot.grid == grids[0] for ballot in ballots) / max(1, len(ballots)))

    def _leaders(self, question: Question, results: Results) -> list[str]:
        return list(count_votes(_ballots(question, results)))[: self._settings.rescore_candidates]

    def _jobs(self, items: Sequence[Item], compute: Callable[[Sequence[Item], CancelCheck], list]) -> list[WorkItem]:
        def cost(item: Item) -> float:
            return item.tokens * (item.tokens + 4 * self.model.settings.width)  # Attention, and the matrices.

        return [
            WorkItem([item.key for item in batch], sum(map(cost, batch)), partial(self._run, compute, batch))
            for batch in batches(items, self._tokens)
        ]

    def _run(
        self, compute: Callable[[Sequence[Item], CancelCheck], list], batch: Sequence[Item], check_cancel: CancelCheck
    ) -> Results:
        training = self.model.training
        try:
            self.model.eval()
            return {item.key: value for item, value in zip(batch, compute(batch, check_cancel), strict=True)}
        except torch.OutOfMemoryError:
            raise ArcringError(f"generation ran out of memory. Set --generate-tokens below {self._tokens}.") from None
        finally:
            self.model.train(training)

    def _generate(self, batch: Sequence[Item], check_cancel: CancelCheck) -> list[Ballot]:
        answers = generate(self.model, [item.episode for item in batch], self._tokens, check_cancel, self._repeater)
        return [Ballot(as_text(grid), score, as_text(other), margin) for grid, score, other, margin in answers]

    def _rescore(self, batch: Sequence[Item], check_cancel: CancelCheck) -> list[dict[str, float]]:
        grids = [[as_grid(text) for text in item.grids] for item in batch]
        scores = log_probabilities(self.model, [item.episode for item in batch], grids, check_cancel)
        return [dict(zip(item.grids, row, strict=True)) for item, row in zip(batch, scores, strict=True)]


def submit(candidates: Mapping[str, Sequence[Sequence[Grid]]]) -> Submission:
    def attempts(grids: Sequence[Grid]) -> tuple[Grid, Grid]:
        return (grids[0], grids[1]) if grids else (np.zeros((2, 2), np.uint8), np.zeros((2, 2), np.uint8))

    return {task: [attempts(grids) for grids in tests] for task, tests in candidates.items()}


def batches(items: Sequence[Item], tokens: int) -> Iterator[list[Item]]:
    """Items of like size together, largest first, so that no batch padded to its first has more than `tokens`."""
    rest = iter(sorted(items, key=lambda item: -item.tokens))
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


def _ballots(question: Question, results: Results) -> list[Ballot]:
    return [Ballot(*results[key]) for key in question.views if key in results]
