"""Answer a set of tasks on all ranks. Evaluation, --eval-only, `arcring solve` and `Solver` all do it here."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from arcring.attention.check import check_kernels
from arcring.inference.adaptation import adapt, can_adapt_to
from arcring.inference.budget import Cost, Length, Seconds, Steps, TimeBudget, estimate_cost
from arcring.inference.ensemble import Candidates, Ensemble, compute
from arcring.inference.journal import Journal, Results, digest
from arcring.inference.loading import LoadedModel
from arcring.inference.options import AdaptationSettings
from arcring.inference.packed import CancelCheck
from arcring.inference.task_networks import NetworkPlan
from arcring.inference.work_queue import WorkItem, WorkQueue
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import World
from arcring.tasks.submission import Submission
from arcring.tasks.task import Grid, TaskSet
from arcring.tasks.values import count, some
from arcring.telemetry.console import Progress

logger = logging.getLogger(__name__)

PLACEHOLDER = np.zeros((2, 2), np.uint8)
Report = Callable[[int], None]


class Answers(NamedTuple):
    ranked: Candidates
    by_solver: Mapping[str, Candidates] = {}
    """Where task networks vote: the ranking of the "model" alone, and that of the "task_networks" alone."""

    @property
    def candidates(self) -> dict[str, list[list[Grid]]]:
        return {task: [[each.grid for each in test] for test in tests] for task, tests in self.ranked.items()}

    @property
    def submission(self) -> Submission:
        """Two attempts for every test input. One without candidates has placeholders."""
        return {
            task: [(test[0].grid, test[:2][-1].grid) if test else (PLACEHOLDER, PLACEHOLDER) for test in tests]
            for task, tests in self.ranked.items()
        }

    @property
    def answered(self) -> int:
        """Test inputs that have a candidate."""
        return sum(bool(test) for tests in self.ranked.values() for test in tests)


class Group(NamedTuple):
    """Tasks that share one adapted copy of each model."""

    tasks: TaskSet
    cost: Cost


class Runner:
    """The answers depend neither on the number of ranks nor on how often the work was stopped.

    The exception is `--adapt-steps auto`, whose steps depend on the clock.
    """

    def __init__(
        self,
        members: Sequence[LoadedModel],
        tasks: TaskSet,
        world: World,
        adaptation: AdaptationSettings | None = None,
        stop_signal: StopSignal | None = None,
        journal_folder: Path | None = None,
        weights_id: str = "",
    ) -> None:
        """Collective. Several `members` are an ensemble. `adaptation` is None in an evaluation.

        Finished work is kept in `journal_folder`, where a later runner with the same `weights_id`, tasks and settings
        finds it, until `forget`.
        """
        self._members, self._tasks, self._adaptation = members, tasks.without_solutions(), adaptation
        self._adapts, self._stop_signal = bool(adaptation and adaptation.adapt_steps), stop_signal
        self._is_timed = adaptation is not None and adaptation.adapt_steps == "auto"
        self._max_side = max(loaded.settings.model.max_side for loaded in members)
        self._ensemble = Ensemble(members, self._tasks)
        self._unadapted: Ensemble | None = None
        if self._adapts and stop_signal is not None:  # Adaptation is slow, so first give every task some answer.
            self._unadapted = Ensemble([_with_one_view(loaded) for loaded in members], self._tasks, "unadapted")
        networks = max(loaded.settings.inference.task_networks for loaded in members)
        self._networks = NetworkPlan(self._tasks, networks, members[0].settings.training.seed, self._max_side)
        self._warn()
        for loaded in members:
            check_kernels(loaded.device, loaded.dtype, loaded.settings.model.head_dim)
        self.work = digest([part for loaded in members for part in self._identity(loaded, weights_id)])
        """A name for all that the results depend on."""
        self._journal = None if journal_folder is None else Journal(journal_folder, self.work, weights_id)
        self._queue = WorkQueue(world, stop_signal, self._journal)

    @property
    def total(self) -> int:
        """The number of results when all is done. Before `prepare`, or with very many views, it is an upper bound."""
        step_counts = len(self._ensemble.first_keys) * self._is_timed
        unadapted = self._unadapted.total if self._unadapted else 0
        return self._ensemble.total + unadapted + self._networks.total + step_counts

    @property
    def done(self) -> int:
        return len(self._queue.results)

    @property
    def captures(self) -> int:
        """This rank's CUDA graphs, apart from those of adapted models."""
        return sum(plan.captures for plan in self._ensemble.plans)

    def prepare(self) -> None:
        """Collective, and optional. Find the exact `total` if that is quick. May raise `Stopped`."""
        self._queue.plan(self._ensemble.draw_if_few)

    def run(self, report: Report = lambda done: None, name: str = "solve", unit: str = "episode") -> None:
        """Collective. Raises `Stopped` on all ranks if one is told to stop. `report` gets the progress of all ranks.

        The model, the task networks and adaptation go at very different paces, so each shows its own progress.
        """
        queue, before = self._queue, 0
        if ensemble := self._unadapted if self._adapts else self._ensemble:
            with self._progress(name, unit, before, lambda: ensemble.total, report) as show:
                for stage in ensemble.stages(queue.results):
                    queue.run(queue.plan(stage), compute, show)
            before = ensemble.total
        if tasks := self._networks.total:
            with self._progress(f"{name}, networks for", "task", before, lambda: tasks, report) as show:
                queue.run(queue.plan(self._networks.work), self._networks.compute, show)
        if self._adapts:
            before += tasks
            with self._progress(f"{name}, adapted", unit, before, lambda: self.total - before, report) as show:
                queue.run(queue.plan(self._adaptation_work), self._adapt_and_answer, show)

    @contextmanager
    def _progress(
        self, name: str, unit: str, before: int, total: Callable[[], int], report: Report
    ) -> Iterator[Report]:
        """That of the `total` results which follow the first `before`."""

        def show(done: int) -> None:
            progress.report(min(done - before, total()), total())
            report(done)

        with Progress(total(), min(self.done - before, total()), name, unit) as progress:
            yield show

    def answers(self, from_journal: bool = False) -> Answers:
        """The best answers so far, however few. While the ranks work, only the journal has the results of all."""
        results = self._journal.read() if from_journal and self._journal else self._queue.results
        candidates = self._ensemble.candidates(results)
        if self._unadapted is not None:
            for task, tests in self._unadapted.candidates(results).items():
                candidates[task] = [adapted or plain for adapted, plain in zip(candidates[task], tests, strict=True)]
        weight = max(loaded.settings.inference.model_vote_weight for loaded in self._members)
        if not self._networks.total:
            return Answers(candidates)
        nothing: Candidates = {task: [[] for _ in tests] for task, tests in candidates.items()}
        together, alone = (self._networks.joined(each, results, weight) for each in (candidates, nothing))
        return Answers(together, {"model": candidates, "task_networks": alone})

    def adapted_steps(self) -> list[int]:
        """The steps of each task that has been adapted to."""
        results, first_keys = self._queue.results, self._ensemble.first_keys
        return [
            results.get(f"{task.id}/steps", self._adaptation.adapt_steps)
            for task in self._tasks
            if self._adaptation and task.id in first_keys and first_keys[task.id][0] in results
            if can_adapt_to(task, self._max_side)
        ]

    def forget(self, also_other_weights: bool = False) -> None:
        """Remove the journal, once the answers are safely written. One rank calls this."""
        if self._journal is not None:
            self._journal.forget(also_other_weights)

    def _identity(self, loaded: LoadedModel, weights_id: str) -> list[object]:
        """What the results depend on. Journals on disk are found by its hash, so an unset new setting is left out."""
        settings = loaded.settings
        episodes = asdict(settings.episodes)
        if episodes["augment"] is None:
            del episodes["augment"]
        inference = asdict(replace(settings.inference, generate_tokens=None))  # A user may have to lower it half-way.
        if not inference["task_networks"]:
            del inference["task_networks"], inference["model_vote_weight"]
        identity: list[object] = [weights_id, str(loaded.dtype), self._tasks.fingerprint, episodes, inference]
        if self._adaptation is not None:
            adaptation = asdict(self._adaptation)
            if adaptation["adapt_embedding_lr_scale"] is None:
                del adaptation["adapt_embedding_lr_scale"]
            identity.append(adaptation)
        if self._adapts and settings.training.loss is not None:
            identity.append(settings.training.loss)
        return identity

    def _adaptation_work(self, check_cancel: CancelCheck) -> list[WorkItem[Group]]:
        """A group's results are stored all at once, so its first keys tell whether it is done."""
        assert self._adaptation is not None
        size, first_keys, work = self._adaptation.adapt_tasks, self._ensemble.first_keys, []
        context_pairs = max(loaded.settings.episodes.most_context_pairs for loaded in self._members)
        answerable = [index for index, task in enumerate(self._tasks.ids) if task in first_keys]
        for start in range(0, len(answerable), size):
            check_cancel()
            tasks = self._tasks.select(answerable[start : start + size])
            cost = estimate_cost(tasks, self._adaptation.adapt_batch_size, context_pairs, self._max_side)
            keys = [key for task in tasks.ids for key in first_keys[task]]
            work.append(WorkItem(keys, cost.training, Group(tasks, cost)))
        # If the time is too short for all groups, the cheapest first gives most of them.
        return sorted(work, key=lambda item: item.cost) if self._is_timed else work

    def _adapt_and_answer(self, groups: Sequence[Group], check_cancel: CancelCheck) -> Iterator[Results]:
        assert self._adaptation is not None
        if isinstance(steps := self._adaptation.adapt_steps, int):
            for group in groups:
                yield self._answer_adapted(group.tasks, [Steps(steps)] * len(self._members), check_cancel)
        elif groups:
            yield from self._share_the_time(groups, check_cancel)

    def _share_the_time(self, groups: Sequence[Group], check_cancel: CancelCheck) -> Iterator[Results]:
        stop, budget, start = self._stop_signal, TimeBudget([group.cost for group in groups]), time.monotonic()
        assert stop is not None and stop.time_limit is not None
        Ensemble(self._members, groups[0].tasks).answer(check_cancel)  # Only to time it.
        budget.note_answering(0, time.monotonic() - start)
        for number, (tasks, _) in enumerate(groups):
            seconds = budget.training_seconds(number, stop.time_limit - stop.reserve - stop.elapsed)
            start, lengths = time.monotonic(), [Seconds(seconds / len(self._members)) for _ in self._members]
            results = self._answer_adapted(tasks, lengths, check_cancel)
            budget.note_answering(number, time.monotonic() - start - sum(length.spent for length in lengths))
            steps = round(sum(length.steps for length in lengths) / len(lengths))
            yield results | {f"{task}/steps": steps for task in tasks.ids}

    def _answer_adapted(self, tasks: TaskSet, lengths: Sequence[Length], check_cancel: CancelCheck) -> Results:
        assert self._adaptation is not None
        adapted = [
            adapt(loaded, tasks, self._adaptation, length, check_cancel)
            for loaded, length in zip(self._members, lengths, strict=True)
        ]
        return Ensemble(adapted, tasks).answer(check_cancel)

    def _warn(self) -> None:
        tasks, max_side = self._tasks, self._max_side
        if self._adaptation is not None and (too_large := self._ensemble.too_large):  # An evaluation warns by itself.
            logger.warning("The model's --max-side %d leaves %s unanswered.", max_side, count(too_large, "test input"))
        if self._adapts and (idle := [task.id for task in tasks if not can_adapt_to(task, max_side)]):
            logger.warning(
                "There is no demonstration within --max-side %d to adapt to in %s: %s.",
                *(max_side, count(len(idle), "task"), some(idle)),
            )
        for number, loaded in enumerate(self._members, 1):
            unknown = [task for task, key in zip(tasks.ids, tasks.keys, strict=True) if key not in loaded.task_rows]
            if unknown and loaded.settings.model.task_embedding and not self._adapts:
                logger.warning(
                    "%s has no embedding for %s, so it uses the one for unknown tasks: %s. "
                    "`arcring solve --adapt-steps N` learns new tasks from their demonstrations.",
                    "The model" if len(self._members) == 1 else f"Model {number} of the ensemble",
                    *(count(len(unknown), "task"), some(unknown)),
                )


def _with_one_view(loaded: LoadedModel) -> LoadedModel:
    inference = replace(loaded.settings.inference, views=1, rescore_views=0)
    changed = replace(loaded, settings=replace(loaded.settings, inference=inference))
    vars(changed)["model"] = loaded.model  # Share it, and do not build another.
    return changed
