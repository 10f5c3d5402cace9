"""The plans of one model or several for the same tasks. Their views vote and rescore together."""

import string
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from arcring.inference.batching import Row
from arcring.inference.journal import Results
from arcring.inference.loading import LoadedModel
from arcring.inference.packed import CancelCheck
from arcring.inference.plan import GenerationPlan, Question, Views
from arcring.inference.voting import Candidate, Vote, count_votes, ranked_candidates
from arcring.inference.work_queue import WorkItem
from arcring.tasks.task import TaskSet

Candidates = dict[str, list[list[Candidate]]]
"""For each task and test input, the distinct grids, best first."""


class MemberBatch(NamedTuple):
    compute: Callable[[Sequence[list[Row]], CancelCheck], Iterator[Results]]
    rows: list[Row]


Stage = Callable[[CancelCheck], list[WorkItem[MemberBatch]]]
"""Plans the next part of the work, once all before it is done."""


class Ensemble:
    def __init__(self, members: Sequence[LoadedModel], tasks: TaskSet, name: str = "") -> None:
        self._tests = dict(zip(tasks.ids, tasks.test_counts.tolist(), strict=True))
        self.plans = [
            GenerationPlan(loaded, tasks, loaded.settings.inference, f"{name}m{number}" if number else name)
            for number, loaded in enumerate(members)
        ]
        self._views: dict[Question, list[Views]] = {}
        self.first_keys: dict[str, list[str]] = {}
        """For each task that can be answered, the key of the first view in each series of generation."""
        for plan in self.plans:
            for question, views in plan.views.items():
                self._views.setdefault(question, []).append(views)
                self.first_keys.setdefault(question.task, []).append(f"{views.generation.prefix}0")
        self.too_large = sum(self._tests.values()) - sum(not question.upright for question in self._views)
        """Test inputs over the largest side of every member."""

    @property
    def total(self) -> int:
        return sum(plan.total for plan in self.plans)

    def draw_if_few(self, check_cancel: CancelCheck) -> None:
        for plan in self.plans:
            plan.draw_if_few(check_cancel)

    def stages(self, results: Results) -> Iterator[Stage]:
        """The caller adds to `results` those of each stage before it asks for the next."""
        for part in range(max(plan.parts(plan.settings.views) for plan in self.plans)):
            yield partial(self._generation_work, part)
        if parts := max(plan.parts(plan.settings.rescore_views) for plan in self.plans):
            series, most = _by_series(results), max(plan.settings.rescore_candidates for plan in self.plans)
            leaders = {question: list(count_votes(self._votes(question, series)))[:most] for question in self._views}
            for part in range(parts):
                yield partial(self._rescoring_work, leaders, part)

    def _generation_work(self, part: int, check_cancel: CancelCheck) -> list[WorkItem[MemberBatch]]:
        by_member = [plan.generation_work(part, check_cancel) for plan in self.plans]
        return [
            WorkItem(item.keys, item.cost, MemberBatch(plan.generate, item.data))
            for round_ in zip(*by_member, strict=True)
            for plan, items in zip(self.plans, round_, strict=True)
            for item in items
        ]

    def _rescoring_work(
        self, leaders: dict[Question, list[str]], part: int, check_cancel: CancelCheck
    ) -> list[WorkItem[MemberBatch]]:
        return [
            WorkItem(item.keys, item.cost, MemberBatch(plan.rescore, item.data))
            for plan in self.plans
            for item in plan.rescoring_work(leaders, part, check_cancel)
        ]

    def answer(self, check_cancel: CancelCheck) -> Results:
        """Do all the work on this rank."""
        results: Results = {}
        for stage in self.stages(results):
            for batch in compute([item.data for item in stage(check_cancel)], check_cancel):
                results |= batch
        return results

    def candidates(self, results: Results) -> Candidates:
        series = _by_series(results)

        def of_test(task: str, test: int) -> list[Candidate]:
            copies = [each for upright in (False, True) if (each := Question(task, test, upright)) in self._views]
            return ranked_candidates([(self._votes(each, series), self._scores(each, series)) for each in copies])

        return {task: [of_test(task, test) for test in range(tests)] for task, tests in self._tests.items()}

    def _votes(self, question: Question, series: dict[str, list[Any]]) -> list[Vote]:
        return [Vote(*vote) for views in self._views[question] for vote in series.get(views.generation.prefix, ())]

    def _scores(self, question: Question, series: dict[str, list[Any]]) -> list[dict[str, float]]:
        return [scores for views in self._views[question] for scores in series.get(views.rescoring.prefix, ())]


def compute(batches: Sequence[MemberBatch], check_cancel: CancelCheck) -> Iterator[Results]:
    """Each batch's results. A member gets all its consecutive batches at once, so that it can work ahead."""
    for method, same in groupby(batches, lambda batch: batch.compute):
        yield from method([batch.rows for batch in same], check_cancel)


def _by_series(results: Results) -> dict[str, list[Any]]:
    """The results that are not empty, by the prefix of their `ViewSeries` and in the order of their views."""
    series: dict[str, list[Any]] = {}
    for key in sorted(results, key=lambda key: (len(key), key)):
        if results[key]:
            series.setdefault(key.rstrip(string.digits), []).append(results[key])
    return series
