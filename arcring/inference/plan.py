"""One model's work on the test inputs of a set of tasks, in batches. Nothing here knows of ranks."""

import bisect
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from arcring.config.settings import InferenceSettings
from arcring.data.episodes import NULL_TASK_ROW, SIZE_TOKENS, Episode, draw_query_episodes
from arcring.data.tokenizer import Tokenizer
from arcring.errors import ArcringError
from arcring.inference.batching import Row, batches, buckets_for, default_tokens, expected_cells, uses_buckets
from arcring.inference.buckets import Buckets
from arcring.inference.decoding import Generated, GreedyDecoder
from arcring.inference.journal import Results
from arcring.inference.loading import LoadedModel
from arcring.inference.packed import CancelCheck, never_cancel
from arcring.inference.rescoring import log_probabilities
from arcring.inference.voting import Vote, as_grid, as_text
from arcring.inference.work_queue import WorkItem
from arcring.tasks.task import Task, TaskSet

ROUNDS = (1, 8)
"""Every test input gets this many views before any gets more, so that work cut short is spread evenly."""
EPISODES_PER_PART = 65_536
"""More than these are planned in parts, each when it is due, so that planning does not grow with the views."""


class Question(NamedTuple):
    """A test input, put to the augmented or the upright copy of its task. The votes on each are counted apart."""

    task: str
    test: int
    upright: bool


class ViewSeries:
    """Distinct episodes, drawn when they are needed. The key of each one's result is `prefix` and its number."""

    def __init__(self, prefix: str, draws: Iterator[Episode | None], count: int) -> None:
        self.prefix, self.count = prefix, count
        """`count` falls as draws turn out to repeat earlier ones."""
        self._draws, self._drawn, self._distinct = draws, 0, 0
        self._waiting: deque[tuple[int, Episode]] = deque()

    def draw(self, end: int, check_cancel: CancelCheck) -> None:
        """`end` counts repeats too: some tasks have very few distinct views, and would use up all their draws."""
        while self._drawn < end and self._distinct < self.count:
            check_cancel()
            self._drawn += 1
            if (episode := next(self._draws)) is None:
                self.count -= 1
            else:
                self._waiting.append((self._distinct, episode))
                self._distinct += 1
        if self._distinct == self.count:
            self._draws = iter(())  # Free what it remembers.

    def take(self, end: int, check_cancel: CancelCheck) -> Iterator[tuple[int, str, Episode]]:
        """Draw up to `end`, and give the number, key and episode of each view that has not been taken yet."""
        self.draw(end, check_cancel)
        while self._waiting:
            check_cancel()
            number, episode = self._waiting.popleft()
            yield number, f"{self.prefix}{number}", episode


class Views(NamedTuple):
    generation: ViewSeries
    rescoring: ViewSeries
    expected_cells: int


class GenerationPlan:
    def __init__(self, loaded: LoadedModel, tasks: TaskSet, settings: InferenceSettings, name: str = "") -> None:
        """`name` keeps apart the results of two plans for the same tasks."""
        self._loaded, self.settings = loaded, settings
        self._tokens = settings.generate_tokens or default_tokens(loaded.model, loaded.settings.model)
        self._bucketed = uses_buckets(loaded.model)
        self.views: dict[Question, Views] = {}
        """A test input over the model's largest side has none."""
        for task, key in zip(tasks, tasks.keys, strict=True):
            for test, pair in enumerate(task.tests):
                if max(pair.input.shape) <= loaded.settings.model.max_side:
                    self._add_views(task, test, loaded.task_rows.get(key, NULL_TASK_ROW), name)
        self.buckets = Buckets(self._tokens)
        """Those of the part that was planned last."""
        self.captures = 0
        """CUDA graphs that this rank has captured."""

    def _add_views(self, task: Task, test: int, row: int, name: str) -> None:
        model, episodes, query = self._loaded.settings.model, self._loaded.settings.episodes, task.tests[test].input

        def series(kind: str, views: int, upright: bool) -> ViewSeries:
            upright_views = min(math.ceil(views * model.upright_share), max(0, views - 1))
            count = upright_views if upright else views - upright_views
            draws = draw_query_episodes(task, query, count, row, model, episodes, upright)
            return ViewSeries(f"{task.id}/{test}/{name}{'u' * upright}{kind}", draws, count)

        cells = expected_cells(task, query, model.max_side) if self._bucketed else query.size
        for upright in (False, True):
            if (generation := series("g", self.settings.views, upright)).count:
                rescoring = series("r", self.settings.rescore_views, upright)
                self.views[Question(task.id, test, upright)] = Views(generation, rescoring, cells)

    @property
    def total(self) -> int:
        """The number of results when all is done. Until every view is drawn, it is an upper bound."""
        return sum(views.generation.count + views.rescoring.count for views in self.views.values())

    def draw_if_few(self, check_cancel: CancelCheck) -> None:
        """Make `total` exact, if that is quick."""
        if self.total <= EPISODES_PER_PART:
            for views in self.views.values():
                views.generation.draw(EPISODES_PER_PART, check_cancel)
                views.rescoring.draw(EPISODES_PER_PART, check_cancel)

    def _end_of(self, part: int, views: int) -> int:
        """The number of draws up to the end of this part."""
        size = max(ROUNDS[-1], EPISODES_PER_PART // max(1, len({question[:2] for question in self.views})))
        return size * (part + 1) if views <= size else ROUNDS[-1] + size * part

    def parts(self, views: int) -> int:
        """In how many parts so many views are planned."""
        first = self._end_of(0, views)
        return views and 1 + math.ceil(max(0, views - first) / (self._end_of(1, views) - first))

    def generation_work(
        self, part: int = 0, check_cancel: CancelCheck = never_cancel
    ) -> list[list[WorkItem[list[Row]]]]:
        """The batches of each round. Ask for each part once, in order."""
        model, end = self._loaded.settings.model, self._end_of(part, self.settings.views)
        rounds: list[list[Row]] = [[] for _ in range(len(ROUNDS) + 1)]
        for views in self.views.values():
            for number, key, episode in views.generation.take(end, check_cancel):
                read, prompt = episode.lengths(model)
                written = prompt + SIZE_TOKENS + _viewed_cells(episode, views.expected_cells)
                rounds[bisect.bisect(ROUNDS, number)].append(Row(key, episode, read, written))
        if self._bucketed and any(rounds):
            self.buckets = buckets_for([row for rows in rounds for row in rows], model, self._tokens)
        return [[self._work_item(batch) for batch in batches(rows, self.buckets)] for rows in rounds]

    def rescoring_work(
        self, leaders: Mapping[Question, list[str]], part: int, check_cancel: CancelCheck
    ) -> list[WorkItem[list[Row]]]:
        """The first item is the views with nothing to decide, and costs nothing. Ask for each part once, in order."""
        model, rows, settled = self._loaded.settings.model, [], []
        end = self._end_of(part, self.settings.rescore_views)
        for question, views in self.views.items():
            grids = leaders[question]
            for _, key, episode in views.rescoring.take(end, check_cancel):
                if len(grids) > 1 and all(_fits(episode, grid, model.max_side) for grid in grids):
                    read, prompt = episode.lengths(model)
                    written = sum(prompt + _viewed_cells(episode, len(grid)) for grid in grids)
                    rows.append(Row(key, episode, read, written, grids))
                else:
                    settled.append(Row(key, episode, 0, 0))
        return [self._work_item(batch) for batch in (settled, *batches(rows, Buckets(self._tokens))) if batch]

    def _work_item(self, batch: list[Row]) -> WorkItem[list[Row]]:
        width = self._loaded.settings.model.width
        cost = sum(row.tokens * (row.tokens + 4 * width) for row in batch)  # Attention, and the matrices.
        return WorkItem([row.key for row in batch], cost, batch)

    def generate(self, work: Sequence[list[Row]], check_cancel: CancelCheck) -> Iterator[Results]:
        settings = self._loaded.settings.model
        decoder, captured = GreedyDecoder(self._loaded.model, settings, self.buckets), self.captures
        episodes = ([row.episode for row in batch] for batch in work)
        with self._explaining_out_of_memory():
            for batch, answers in zip(work, decoder.generate(episodes, check_cancel), strict=True):
                self.captures = captured + decoder.graphs.captures
                yield {row.key: _as_vote(each, settings.max_side) for row, each in zip(batch, answers, strict=True)}

    def rescore(self, work: Sequence[list[Row]], check_cancel: CancelCheck) -> Iterator[Results]:
        model, tokenizer = self._loaded.model, Tokenizer(self._loaded.settings.model)
        queries = ([(row.episode, [as_grid(text) for text in row.grids]) for row in batch] for batch in work)
        with self._explaining_out_of_memory():
            for batch, scores in zip(work, log_probabilities(model, tokenizer, queries, check_cancel), strict=True):
                yield {
                    row.key: dict(zip(row.grids, each, strict=True)) for row, each in zip(batch, scores, strict=True)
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
    """--augment may enlarge a grid, and another member of an ensemble may write larger ones."""
    grid = as_grid(answer)
    return max((grid if episode.view.transform is None else episode.view.apply(grid)).shape) <= max_side
