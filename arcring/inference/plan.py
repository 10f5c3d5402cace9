"""The jobs of one model or several on a set of tasks, in batches, and the ranking of their results.

Nothing here runs a model or knows of ranks. The batches depend on the device's kind and size, never on the ranks.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from arcring.data.batches import CancelCheck, EpisodeTokenizer, fitted
from arcring.data.episodes import NULL_TASK_ROW, Episode, draw_query_episodes
from arcring.inference.journal import Job, Kind, Results
from arcring.inference.loading import LoadedModel
from arcring.inference.voting import Candidate, Vote, as_grid, count_votes, ranked_candidates
from arcring.inference.work_queue import WorkItem
from arcring.models.buckets import Buckets
from arcring.models.decoder import ROOM_BEYOND_ANSWER
from arcring.tasks.task import Grid, Task, TaskSet

Candidates = dict[str, list[list[Candidate]]]
"""For each task and test input, the distinct grids, best first."""

EARLY_VIEWS = 8
"""Every test input gets one view and then this many before any gets more, so a stop leaves the work even."""
HINTS = 3
EPISODES_PER_PART = 65_536
"""Episodes are planned in parts of about this size, each just before it runs, however many views there are."""
CPU_BATCH_BYTES = 256 << 20
GPU_BATCH_SHARE = 1 / 8


class Row(NamedTuple):
    """An episode in a batch, with the tokens that it is expected to have."""

    job: Job
    episode: Episode
    encoder: int
    decoder: int
    grids: Sequence[str] = ()
    """The candidates to rescore."""

    @property
    def tokens(self) -> int:
        return self.encoder + self.decoder


class JobBatch(NamedTuple):
    """Jobs of one kind for one model. If `loaded` is None, the jobs need no computation and their result is None."""

    loaded: LoadedModel | None
    buckets: Buckets
    jobs: list[Job]
    rows: list[Row]


Stage = Callable[[CancelCheck], list[WorkItem[JobBatch]]]
"""Plans the next part of the work, once all before it is done."""


class Series(NamedTuple):
    """One model's views of one test input, for the task's augmented or upright copy. They are drawn lazily."""

    views: int
    draws: Iterator[tuple[int, Episode | None]]
    expected_cells: int


class Plan:
    """The views of several `members` vote and rescore together. `kind` is that of the jobs that generate answers."""

    def __init__(self, members: Sequence[LoadedModel], tasks: TaskSet, kind: Kind = "answer") -> None:
        self._members, self._kind = members, kind
        self._tests = dict(zip(tasks.ids, tasks.test_counts.tolist(), strict=True))
        self._series: dict[Job, Series] = {}
        for task, key in zip(tasks, tasks.keys, strict=True):
            for member, loaded in enumerate(members):
                for test, pair in enumerate(task.tests):
                    if max(pair.input.shape) <= loaded.settings.model.max_side:
                        self._add_series(Job(kind, task.id, test, member=member), task, key)
        self.questions = {(job.task, job.test) for job in self._series}
        """The test inputs that fit the --max-side of at least one member."""
        self.shortened = 0
        """The number of views so far that were too long for a model, and so lost demonstrations or were skipped."""
        self.total = sum(series.views for series in self._series.values())

    def _add_series(self, job: Job, task: Task, key: str) -> None:
        loaded, query = self._members[job.member], task.tests[job.test].input
        model, inference = loaded.settings.model, loaded.settings.inference
        row, cells = loaded.task_rows.get(key, NULL_TASK_ROW), expected_cells(task, query, model.max_side)

        def share(views: int, upright: bool) -> int:
            upright_views = min(math.ceil(views * model.upright_share), max(0, views - 1))
            return upright_views if upright else views - upright_views

        views: dict[Kind, int] = {"draft": 1}
        if job.kind == "answer":
            views = {"answer": inference.views, "rescore": inference.rescore_views}
        for upright in (False, True):
            for kind in views if share(views[job.kind], upright) else ():
                count = share(views[kind], upright)
                draws = draw_query_episodes(task, query, count, row, model, loaded.settings.episodes, upright)
                self._series[job._replace(kind=kind, upright=upright)] = Series(count, enumerate(draws), cells)

    def stages(self, results: Results) -> Iterator[Stage]:
        """The caller must add each stage's results to `results` before it asks for the next stage.

        The first view is a stage of its own, since its answers are the best guess at those of the others.
        """
        if not (parts := self._parts(self._kind)):
            return
        yield partial(self._generation, {}, 1)
        first = self._votes({job: result for job, result in results.items() if job.view == 0})
        hints = {copy: list(map(as_grid, islice(count_votes(votes), HINTS))) for copy, votes in first.items()}
        yield from (partial(self._generation, hints, views) for views in (parts[0] - 1, *parts[1:]) if views)
        if parts := self._parts("rescore"):
            most = max(loaded.settings.inference.rescore_candidates for loaded in self._members)
            leaders = {copy: list(count_votes(votes))[:most] for copy, votes in self._votes(results).items()}
            yield from (partial(self._rescoring, leaders, views) for views in parts)

    def _parts(self, kind: Kind) -> list[int]:
        """For each part, its number of views per series. If there are several, the first is small, to answer early."""
        most = max((series.views for job, series in self._series.items() if job.kind == kind), default=0)
        size = max(EARLY_VIEWS, EPISODES_PER_PART // max(1, len(self.questions)))
        starts = [0] * bool(most) if most <= size else [0, *range(EARLY_VIEWS, most, size)]
        return [stop - start for start, stop in pairwise([*starts, most])]

    def _draw(self, kind: Kind, views: int, check_cancel: CancelCheck) -> Iterator[tuple[Job, Episode | None, int]]:
        """The next views of each series, with the expected cells. One that repeats an earlier view has no episode."""
        for job, series in self._series.items():
            for view, episode in islice(series.draws, views if job.kind == kind else 0):
                check_cancel()
                episode = episode and self._fitted(episode, self._members[job.member], series.expected_cells)
                yield job._replace(view=view), episode, series.expected_cells

    def _fitted(self, episode: Episode, loaded: LoadedModel, cells: int) -> Episode | None:
        """Drop demonstrations until the expected answer fits, or failing that a one-cell answer. None if neither does.

        Doing it here gives rescoring the same prompt as generation.
        """
        for answer in (_blank_answer(episode, cells), _blank_answer(episode, 1)._replace(context=(), slots=())):
            if found := fitted(answer, loaded.family.tokenizer):
                self.shortened += (pairs := len(found.context)) < len(episode.context)
                return episode._replace(context=episode.context[:pairs], slots=episode.slots[:pairs])
        self.shortened += 1
        return None

    def _generation(
        self, hints: dict[Job, list[Grid]], views: int, check_cancel: CancelCheck
    ) -> list[WorkItem[JobBatch]]:
        rows: list[list[Row]] = [[] for _ in self._members]
        repeats = []
        items: list[WorkItem[JobBatch]] = []
        for job, episode, cells in self._draw(self._kind, views, check_cancel):
            if episode is None:
                repeats.append(job)
            else:
                tokenizer = self._members[job.member].family.tokenizer
                if episode.view.transform is None:  # The user's transform may not take every grid.
                    limit = self._members[job.member].settings.model.max_side
                    episode = episode._replace(hints=[g for g in hints.get(_copy_of(job), []) if max(g.shape) <= limit])
                rows[job.member].append(Row(job, episode, *expected_lengths(tokenizer, episode, cells)))
        buckets = [buckets_for(loaded, own) for loaded, own in zip(self._members, rows, strict=True)]
        for is_early in (True, False):
            for member, own in enumerate(rows):
                due = [row for row in own if (row.job.view < EARLY_VIEWS) == is_early]
                items += self._work_items(member, due, buckets[member])
        return _settled(repeats) + items

    def _rescoring(
        self, leaders: dict[Job, list[str]], views: int, check_cancel: CancelCheck
    ) -> list[WorkItem[JobBatch]]:
        rows: list[list[Row]] = [[] for _ in self._members]
        settled = []
        items: list[WorkItem[JobBatch]] = []
        for job, episode, _ in self._draw("rescore", views, check_cancel):
            loaded, grids = self._members[job.member], leaders.get(_copy_of(job), [])
            if episode and len(grids) > 1 and all(_fits(episode, each, loaded) for each in grids):
                read, written = zip(
                    *(expected_lengths(loaded.family.tokenizer, episode, len(grid)) for grid in grids), strict=True
                )
                in_turn = loaded.family.tokenizer.masks.causal  # Then the grids take turns in one row of a cache.
                rows[job.member].append(Row(job, episode, read[0], (max if in_turn else sum)(written), grids))
            else:
                settled.append(job)
        for member, own in enumerate(rows):
            items += self._work_items(member, own, Buckets(batch_tokens(self._members[member])))
        return _settled(settled) + items

    def _work_items(self, member: int, rows: Sequence[Row], buckets: Buckets) -> Iterator[WorkItem[JobBatch]]:
        loaded = self._members[member]
        for batch in batches(rows, buckets):
            jobs, cost = [row.job for row in batch], loaded.family.flops([(row.encoder, row.decoder) for row in batch])
            yield WorkItem(jobs, cost, JobBatch(loaded, buckets, jobs, batch))

    def _votes(self, results: Results) -> dict[Job, list[Vote]]:
        return {
            copy: [Vote(*each) for votes in found for each in votes]
            for copy, found in _by_copy(results, self._kind).items()
        }

    def finished(self, results: Results, kind: Kind) -> set[str]:
        """The tasks that have had all their views of this kind, and have a vote for every test input."""
        done = Counter(job._replace(view=0) for job in results if job.kind == kind)
        voted = {(job.task, job.test) for job, votes in results.items() if job.kind == self._kind and votes}
        lacking = {job.task for job, series in self._series.items() if job.kind == kind and done[job] < series.views}
        answered = (task for task, tests in self._tests.items() if all((task, n) in voted for n in range(tests)))
        return {task for task in answered if self._tests[task]} - lacking

    def candidates(self, results: Results) -> Candidates:
        votes, scores = self._votes(results), _by_copy(results, "rescore") if self._kind == "answer" else {}
        as_nvarc = any(
            each.settings.model.pretrained or each.settings.inference.search_threshold for each in self._members
        )

        def of_test(task: str, test: int) -> list[Candidate]:
            copies = [Job("answer", task, test, upright) for upright in (False, True)]
            return ranked_candidates([(votes.get(copy, []), scores.get(copy, [])) for copy in copies], as_nvarc)

        return {task: [of_test(task, test) for test in range(tests)] for task, tests in self._tests.items()}


def _settled(jobs: list[Job]) -> list[WorkItem[JobBatch]]:
    return [WorkItem(jobs, 0, JobBatch(None, Buckets(0), jobs, []))] if jobs else []


def _copy_of(job: Job) -> Job:
    """The key under which votes are counted: the test input, and whether the task's upright copy answered it."""
    return Job("answer", job.task, job.test, job.upright)


def _by_copy(results: Results, kind: Kind) -> dict[Job, list[Any]]:
    """The results of this kind that are not None, in the order of the members and their views."""
    found = defaultdict(list)
    for job in sorted(job for job, result in results.items() if job.kind == kind and result):
        found[_copy_of(job)].append(results[job])
    return found


def _fits(episode: Episode, answer: str, loaded: LoadedModel) -> bool:
    """--augment may enlarge a grid, and another view or another member of an ensemble may have room for larger ones."""
    answered = episode._replace(answer=as_grid(answer)).resized()
    assert answered.answer is not None
    has_room = loaded.family.tokenizer.context_that_fits(answered) == len(episode.context)
    return has_room and max(answered.answer.shape) <= loaded.settings.model.max_side


def expected_cells(task: Task, query: Grid, max_side: int) -> int:
    """A guess at the answer's size, from the demonstrations. It decides only which episodes share a batch."""
    sizes = [(pair.input.size, pair.output.size) for pair in task.demos if pair.output is not None]
    if len({output for _, output in sizes}) == 1 and any(given != output for given, output in sizes):
        return min(sizes[0][1], max_side**2)
    return min(round(query.size * max((output / given for given, output in sizes), default=1)), max_side**2)


def expected_lengths(tokenizer: EpisodeTokenizer, episode: Episode, cells: int) -> tuple[int, int]:
    return tokenizer.lengths(_blank_answer(episode, cells))


def _blank_answer(episode: Episode, cells: int) -> Episode:
    """The episode with a dummy answer, for counting tokens. `cells` is its size before --augment resizes it."""
    resized = episode.resized()
    cells = max(1, cells * resized.query.size // episode.query.size)
    height = math.gcd(cells, len(resized.query))
    return resized._replace(answer=np.empty((height, cells // height), np.uint8))


def batch_bytes(device: torch.device) -> int:
    """On a GPU, a share of the total memory. Free memory varies between launches, and the batches must not."""
    if device.type == "cuda":
        return int(GPU_BATCH_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return CPU_BATCH_BYTES


def batch_tokens(loaded: LoadedModel) -> int:
    if tokens := loaded.settings.inference.generate_tokens:
        return tokens
    sizes = loaded.family.activations(loaded.model)
    return int(batch_bytes(loaded.device) // ((sizes.cached + sizes.passing) * loaded.dtype.itemsize))


def uses_graphs(loaded: LoadedModel) -> bool:
    return loaded.device.type == "cuda" and loaded.family.tokenizer.masks.causal


def buckets_for(loaded: LoadedModel, rows: Sequence[Row]) -> Buckets:
    if not (rows and uses_graphs(loaded)):
        return Buckets(batch_tokens(loaded))
    largest = np.empty((loaded.settings.model.max_side,) * 2, np.uint8)
    longest = max(loaded.family.tokenizer.lengths(row.episode.resized()._replace(answer=largest))[1] for row in rows)
    return Buckets.for_lengths(
        batch_tokens(loaded), [(row.encoder, row.decoder) for row in rows], longest + ROOM_BEYOND_ANSWER
    )


def batches(rows: Sequence[Row], buckets: Buckets) -> Iterator[list[Row]]:
    """Batches of rows, longest first. Each has as many rows as fit the cache when padded to its first row's length."""
    capacity: Callable[[int, int], int] = cache(buckets.capacity)

    def order(row: Row) -> tuple[int, ...]:
        # A bucket's rows all take as many steps as its longest answer.
        return (capacity(row.encoder, row.decoder), -row.decoder, -row.encoder) if buckets.shapes else (-row.tokens,)

    rest = iter(sorted(rows, key=order))
    for first in rest:
        yield [first, *islice(rest, capacity(first.encoder, first.decoder) - 1)]
