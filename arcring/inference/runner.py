"""Answer a set of tasks on all ranks. Evaluation, --eval-only, `arcring solve` and `Solver` all do it here."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from arcring.config.settings import MAX_CONTEXT_PAIRS
from arcring.data.batches import CancelCheck
from arcring.errors import ArcringError
from arcring.inference.adaptation import Cost, Length, Seconds, Steps, TimeBudget, adapt, can_adapt_to, estimate_cost
from arcring.inference.journal import Job, Journal, Results, digest
from arcring.inference.loading import LoadedModel
from arcring.inference.options import AdaptationSettings
from arcring.inference.plan import Candidates, JobBatch, Plan
from arcring.inference.voting import NetworkVote, Vote, as_grid, as_text, with_network_votes
from arcring.inference.work_queue import WorkItem, WorkQueue
from arcring.models.family import Generated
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
        self.captures = 0
        """The number of CUDA graphs that this rank has captured."""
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
        return len(self._queue.results)

    def run(self, report: Report = lambda done: None, name: str = "solve", unit: str = "episode") -> None:
        """Collective. Raises `Stopped` on all ranks if one is told to stop. `report` gets the progress of all ranks.

        The model, the task networks and adaptation go at very different paces, so each shows its own progress.
        """
        queue, plan = self._queue, self._drafts if self._adapts else self._plan
        if before := plan.total:
            with self._progress(name, unit, 0, plan.total, report) as show:
                for stage in plan.stages(queue.results):
                    queue.run(queue.plan(stage), self._compute, show)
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

    def adapted_steps(self) -> list[int]:
        """The number of adaptation steps of each task that has finished adapting."""
        jobs = (Job("adaptation", task.id) for task in self._tasks if can_adapt_to(task, self._max_side))
        return [self._queue.results[job] for job in jobs if job in self._queue.results]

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

    def _compute(self, batches: Sequence[JobBatch], check_cancel: CancelCheck) -> Iterator[Results]:
        """Each batch's results. A model gets all its consecutive batches at once, so that it can work ahead."""
        for _, same in groupby(batches, lambda batch: id(batch.loaded)):
            loaded, buckets, jobs, _ = (work := list(same))[0]
            try:
                if loaded is None:
                    yield from (dict.fromkeys(batch.jobs) for batch in work)
                elif jobs[0].kind == "rescore":
                    yield from _rescore(loaded, work, check_cancel)
                else:
                    decoder, max_side = loaded.family.decoder(loaded.model, buckets), loaded.settings.model.max_side
                    episodes, captured = ([row.episode for row in batch.rows] for batch in work), self.captures
                    for batch, answers in zip(work, decoder.generate(episodes, check_cancel), strict=True):
                        self.captures = captured + decoder.captures
                        yield {job: _as_vote(each, max_side) for job, each in zip(batch.jobs, answers, strict=True)}
            except torch.OutOfMemoryError:
                raise ArcringError(
                    f"generation ran out of memory. Set --generate-tokens below {buckets.tokens}."
                ) from None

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
            cost = estimate_cost(tasks, self._adaptation.adapt_batch_size, context_pairs, self._max_side)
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
        self._answer_alone(self.members, groups[0].tasks, check_cancel)  # Only to time it.
        budget.note_answering(0, time.monotonic() - start)
        for number, (tasks, _) in enumerate(groups):
            seconds = budget.training_seconds(number, stop.time_limit - stop.reserve - stop.elapsed)
            start, lengths = time.monotonic(), [Seconds(seconds / len(self.members)) for _ in self.members]
            results = self._answer_adapted(tasks, lengths, check_cancel)
            budget.note_answering(number, time.monotonic() - start - sum(length.spent for length in lengths))
            yield results

    def _answer_adapted(self, tasks: TaskSet, lengths: Sequence[Length], check_cancel: CancelCheck) -> Results:
        assert self._adaptation is not None
        adapted = [
            adapt(loaded, tasks, self._adaptation, length, check_cancel)
            for loaded, length in zip(self.members, lengths, strict=True)
        ]
        steps = round(sum(length.steps for length in lengths) / len(lengths))
        return self._answer_alone(adapted, tasks, check_cancel) | {Job("adaptation", task): steps for task in tasks.ids}

    def _answer_alone(self, members: Sequence[LoadedModel], tasks: TaskSet, check_cancel: CancelCheck) -> Results:
        """All the work on these tasks, on this rank."""
        results: Results = {}
        for stage in Plan(members, tasks).stages(results):
            for computed in self._compute([item.data for item in stage(check_cancel)], check_cancel):
                results |= computed
        return results

    def _warn(self) -> None:
        tasks, max_side = self._tasks, self._max_side
        too_large = int(tasks.test_counts.sum()) - len(self._plan.questions)
        if self._adaptation is not None and too_large:  # An evaluation warns by itself.
            logger.warning("The model's --max-side %d leaves %s unanswered.", max_side, count(too_large, "test input"))
        if self._adapts and (idle := [task.id for task in tasks if not can_adapt_to(task, max_side)]):
            logger.warning(
                "There is no demonstration within --max-side %d to adapt to in %s: %s.",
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


def _rescore(loaded: LoadedModel, work: Sequence[JobBatch], check_cancel: CancelCheck) -> Iterator[Results]:
    decoder = loaded.family.decoder(loaded.model, work[0].buckets)
    queries = ([(row.episode, [as_grid(text) for text in row.grids]) for row in batch.rows] for batch in work)
    for batch, scores in zip(work, decoder.log_probabilities(queries, check_cancel), strict=True):
        yield {row.job: dict(zip(row.grids, each, strict=True)) for row, each in zip(batch.rows, scores, strict=True)}


def _as_vote(answer: Generated, max_side: int) -> Vote | None:
    """Undoing --augment may fail, or give a grid that is too large. That view then casts no vote."""
    grid, runner_up = (
        None if each is None or max(each.shape) > max_side else as_text(each)
        for each in (answer.grid, answer.runner_up)
    )
    return None if grid is None else Vote(grid, answer.log_probability, runner_up or grid, answer.margin)
