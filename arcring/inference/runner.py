"""Answer a set of tasks on all ranks. Evaluation, --eval-only, `arcring solve` and `Solver` all do it here."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from arcring.config.settings import MAX_CONTEXT_PAIRS
from arcring.data.batches import CancelCheck
from arcring.inference.adaptation import (
    Cost,
    Length,
    Seconds,
    Steps,
    TimeBudget,
    adapt,
    batch_size,
    can_adapt_to,
    estimate_cost,
)
from arcring.inference.compute import Computer
from arcring.inference.journal import Job, Journal, Results, count_done, digest
from arcring.inference.loading import LoadedModel
from arcring.inference.options import AdaptationSettings
from arcring.inference.plan import Candidates, Plan
from arcring.inference.voting import NetworkVote, as_text, with_network_votes
from arcring.inference.work_queue import WorkItem, WorkQueue
from arcring.runtime.failures import is_out_of_memory
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import World
from arcring.task_networks import answer_tasks
from arcring.tasks.submission import Submission
from arcring.tasks.task import Grid, Task, TaskSet
from arcring.tasks.values import count, some
from arcring.telemetry.console import Progress

logger = logging.getLogger(__name__)

PLACEHOLDER = np.zeros((2, 2), np.uint8)
NETWORK_TRAINING_CELLS = 2000
"""Training a task's networks takes about as long as the features of this many cells."""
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
        self.members, self._tasks, self._adaptation = members, tasks.without_solutions(), adaptation
        self._adapts, self._stop_signal = bool(adaptation and adaptation.adapt_steps), stop_signal
        self._max_side = max(loaded.settings.model.max_side for loaded in members)
        self._networks = max(loaded.settings.inference.task_networks for loaded in members)
        self._plan = Plan(members, self._tasks)
        self._answerable = {task for task, _ in self._plan.questions}
        # Adaptation is slow, so if the work can be stopped, the unadapted model first answers every task.
        self._drafts = Plan(members if self._adapts and stop_signal is not None else [], self._tasks, "draft")
        self.total = self._plan.total + self._drafts.total
        """The number of jobs."""
        self.total += len(tasks) * bool(self._networks) + len(self._answerable) * self._adapts
        self._computer = Computer()
        self._warn()
        for loaded in reversed(members):  # Reversed, so that the first member's device settings win.
            loaded.family.prepare_device(loaded.device)
        parts = [weights_id, self._tasks.fingerprint, adaptation and asdict(adaptation), *map(self._identity, members)]
        self.work = digest(parts)
        """A digest of everything that the results depend on."""
        self._journal = None if journal_folder is None else Journal(journal_folder, self.work, weights_id)
        self._queue = WorkQueue(world, stop_signal, self._journal)

    @property
    def done(self) -> int:
        return count_done(self._queue.results)

    @property
    def captures(self) -> int:
        """The number of CUDA graphs that this rank has captured."""
        return self._computer.captures

    def run(self, report: Report = lambda done: None, name: str = "solve", unit: str = "episode") -> None:
        """Collective. Raises `Stopped` on all ranks if one is told to stop. `report` gets the progress of all ranks.

        Tasks that ran out of memory are named at the end.
        """
        try:
            self._run(report, name, unit)
        finally:
            if short := sorted(job.task for job in self._queue.results if job.kind == "memory"):
                logger.warning(
                    "%s ran out of memory, and so went without adaptation, demonstrations or views: %s.",
                    *(count(len(short), "task"), ", ".join(short)),
                )

    def _run(self, report: Report, name: str, unit: str) -> None:
        """The model, the task networks and adaptation go at very different paces, so each shows its own progress."""
        queue, plan = self._queue, self._drafts if self._adapts else self._plan
        if before := plan.total:
            with self._progress(name, unit, 0, plan.total, report) as show:
                for stage in plan.stages(queue.results):
                    queue.run(queue.plan(stage), self._computer.compute, show)
            if plan.shortened:
                logger.warning(
                    "%s too long for the model, and left out demonstrations.", count(plan.shortened, "view") + " were"
                )
        if self._networks:
            with self._progress(f"{name}, networks for", "task", before, len(self._tasks), report) as show:
                queue.run(queue.plan(self._network_work), self._train_networks, show)
            before += len(self._tasks)
        if self._adapts:
            with self._progress(f"{name}, adapted", unit, before, self.total - before, report) as show:
                queue.run(queue.plan(self._adaptation_work), self._adapt_and_answer, show)

    @contextmanager
    def _progress(self, name: str, unit: str, before: int, total: int, report: Report) -> Iterator[Report]:
        """Show the progress of the `total` jobs that follow the first `before` jobs."""

        def show(done: int) -> None:
            progress.update(min(done - before, total))
            report(done)

        with Progress(total, min(self.done - before, total), name, unit) as progress:
            yield show

    def answers(self, from_journal: bool = False) -> Answers:
        """The best answers so far, however few. While the ranks work, only the journal has the results of all."""
        results = self._journal.read() if from_journal and self._journal else self._queue.results
        candidates = self._plan.candidates(results)
        if self._drafts.total:
            for task, drafts in self._drafts.candidates(results).items():
                candidates[task] = [adapted or draft for adapted, draft in zip(candidates[task], drafts, strict=True)]
        if not self._networks:
            return Answers(candidates)
        weight = max(loaded.settings.inference.model_vote_weight for loaded in self.members)
        together, alone = {}, {}
        for task, tests in candidates.items():
            found = results.get(Job("networks", task)) or [[] for _ in tests]
            votes = [[NetworkVote(*vote) for vote in test] for test in found]
            together[task] = [with_network_votes(*pair, weight) for pair in zip(tests, votes, strict=True)]
            alone[task] = [with_network_votes([], test, weight) for test in votes]
        return Answers(together, {"model": candidates, "task_networks": alone})

    def summary(self) -> str:
        """How many tasks got each step."""
        results, inference = self._queue.results, [loaded.settings.inference for loaded in self.members]

        def share(done: int) -> str:
            return f"{done:,} of {count(len(self._tasks), 'task')}"

        answered, rescored = (share(len(self._plan.finished(results, kind))) for kind in ("answer", "rescore"))
        verb = "Answered" if all(each.search_threshold is None for each in inference) else "Searched"
        parts = [f"{verb} {answered} under {count(sum(each.views for each in inference), 'view')}."]
        if self._adapts:
            steps = [each for job, each in results.items() if job.kind == "adaptation" and each]
            span = " to ".join(f"{each:,}" for each in sorted({min(steps), max(steps)})) if steps else ""
            parts.insert(0, f"Adapted {share(len(steps))}{span and f', with {span} steps each'}.")
        if any(each.rescore_views for each in inference):
            parts.append(f"Rescored {rescored}.")
        if self._networks:
            parts.append(f"Trained networks for {share(sum(job.kind == 'networks' for job in results))}.")
        return " ".join(parts)

    def forget(self, also_other_weights: bool = False) -> None:
        """Remove the journal, once the answers are safely written. One rank calls this."""
        if self._journal is not None:
            self._journal.forget(also_other_weights)

    def _identity(self, loaded: LoadedModel) -> list[object]:
        settings = loaded.settings
        inference = replace(settings.inference, generate_tokens=None)  # A user may have to lower it half-way.
        loss = settings.training.loss if self._adapts else None
        model = [str(loaded.dtype), settings.model.model_args, settings.model.prompt_format]
        return [*model, loaded.family.base_fingerprint(), asdict(settings.episodes), asdict(inference), loss]

    def _network_work(self, check_cancel: CancelCheck) -> list[WorkItem[Task]]:
        items = []
        for task in self._tasks:
            check_cancel()
            cells = sum(pair.input.size for pair in (*task.demos[:MAX_CONTEXT_PAIRS], *task.tests))
            items.append(WorkItem([Job("networks", task.id)], NETWORK_TRAINING_CELLS + cells, task))
        return items

    def _train_networks(self, tasks: Sequence[Task], check_cancel: CancelCheck) -> Iterator[Results]:
        seed = self.members[0].settings.training.seed
        for task, tests in answer_tasks(tasks, self._networks, seed, self._max_side, check_cancel):
            votes = [[NetworkVote(as_text(each.grid), *each[1:]) for each in answers] for answers in tests]
            yield {Job("networks", task.id): votes}

    def _adaptation_work(self, check_cancel: CancelCheck) -> list[WorkItem[Group]]:
        assert self._adaptation is not None
        size, work = self._adaptation.adapt_tasks, []
        context_pairs = max(loaded.settings.episodes.most_context_pairs for loaded in self.members)
        answerable = [index for index, task in enumerate(self._tasks.ids) if task in self._answerable]
        for start in range(0, len(answerable), size):
            check_cancel()
            tasks = self._tasks.select(answerable[start : start + size])
            cost = estimate_cost(
                tasks, max(batch_size(each, self._adaptation) for each in self.members), context_pairs, self._max_side
            )
            work.append(WorkItem([Job("adaptation", task) for task in tasks.ids], cost.training, Group(tasks, cost)))
        # If time runs out, doing the cheapest groups first finishes the most groups.
        return sorted(work, key=lambda item: item.cost) if self._adaptation.adapt_steps == "auto" else work

    def _adapt_and_answer(self, groups: Sequence[Group], check_cancel: CancelCheck) -> Iterator[Results]:
        assert self._adaptation is not None
        if isinstance(steps := self._adaptation.adapt_steps, int):
            for group in groups:
                yield self._answer_adapted(group.tasks, [Steps(steps)] * len(self.members), check_cancel)
        elif groups:
            yield from self._share_the_time(groups, check_cancel)

    def _share_the_time(self, groups: Sequence[Group], check_cancel: CancelCheck) -> Iterator[Results]:
        stop, budget, start = self._stop_signal, TimeBudget([group.cost for group in groups]), time.monotonic()
        assert stop is not None and stop.time_limit is not None
        self._computer.answer(self.members, groups[0].tasks, check_cancel)  # Only to time it.
        budget.note_answering(0, time.monotonic() - start)
        for number, (tasks, _) in enumerate(groups):
            seconds = budget.training_seconds(number, stop.time_limit - stop.reserve - stop.elapsed)
            start, lengths = time.monotonic(), [Seconds(seconds / len(self.members)) for _ in self.members]
            results = self._answer_adapted(tasks, lengths, check_cancel)
            budget.note_answering(number, time.monotonic() - start - sum(length.spent for length in lengths))
            yield results

    def _answer_adapted(self, tasks: TaskSet, lengths: Sequence[Length], check_cancel: CancelCheck) -> Results:
        assert self._adaptation is not None
        members, steps, results = [], [], {}
        for loaded, length in zip(self.members, lengths, strict=True):
            try:
                adapted = adapt(loaded, tasks, self._adaptation, length, check_cancel)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                logger.warning(
                    "Adapting to %s ran out of memory. Try a lower --adapt-batch-size.", some(list(tasks.ids))
                )
                adapted, results = loaded, dict.fromkeys((Job("memory", task) for task in tasks.ids), True)
            members.append(adapted)
            steps.append(0 if adapted is loaded else length.steps)
        if results:
            gc.collect()  # The copy that failed is held by cycles.
        results |= self._computer.answer(members, tasks, check_cancel)
        mean = math.ceil(sum(steps) / len(steps))
        return results | {Job("adaptation", task.id): mean * self._can_adapt_to(task) for task in tasks}

    def _can_adapt_to(self, task: Task) -> bool:
        return any(can_adapt_to(task, loaded) for loaded in self.members)

    def _warn(self) -> None:
        tasks, max_side = self._tasks, self._max_side
        too_large = int(tasks.test_counts.sum()) - len(self._plan.questions)
        if self._adaptation is not None and too_large:  # An evaluation warns by itself.
            logger.warning("The model's --max-side %d leaves %s unanswered.", max_side, count(too_large, "test input"))
        if self._adapts and (idle := [task.id for task in tasks if not self._can_adapt_to(task)]):
            logger.warning(
                "There is no demonstration within --max-side %d and the model's length to adapt to in %s: %s.",
                *(max_side, count(len(idle), "task"), some(idle)),
            )
        for number, loaded in enumerate(self.members, 1):
            unknown = [task for task, key in zip(tasks.ids, tasks.keys, strict=True) if key not in loaded.task_rows]
            if unknown and loaded.settings.model.task_embedding and not self._adapts:
                logger.warning(
                    "%s has no embedding for %s, so it uses the one for unknown tasks: %s. "
                    "`arcring solve --adapt-steps N` learns new tasks from their demonstrations.",
                    "The model" if len(self.members) == 1 else f"Model {number} of the ensemble",
                    *(count(len(unknown), "task"), some(unknown)),
                )
