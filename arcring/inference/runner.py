"""Answer a set of tasks on all ranks. Evaluation, --eval-only, `arcring solve` and `Solver` all do it here."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from arcring.attention.check import check_kernels
from arcring.inference.adaptation import adapt, can_adapt_to
from arcring.inference.journal import Journal, Results
from arcring.inference.loading import LoadedModel
from arcring.inference.options import AdaptationSettings
from arcring.inference.packed import CancelCheck
from arcring.inference.plan import Candidates, GenerationPlan
from arcring.inference.work_queue import WorkItem, WorkQueue
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import World
from arcring.tasks.submission import Submission
from arcring.tasks.task import TaskSet
from arcring.tasks.values import count, some

logger = logging.getLogger(__name__)

PLACEHOLDER = np.zeros((2, 2), np.uint8)


class Answers(NamedTuple):
    submission: Submission
    """Two attempts for every test input. One without candidates has placeholders."""
    candidates: Candidates


class Runner:
    """The answers depend neither on the number of ranks nor on how often the work was stopped."""

    def __init__(
        self,
        loaded: LoadedModel,
        tasks: TaskSet,
        world: World,
        adaptation: AdaptationSettings | None = None,
        stop_signal: StopSignal | None = None,
        journal_folder: Path | None = None,
        weights_id: str = "",
    ) -> None:
        """Collective. `adaptation` is None in an evaluation.

        Finished work is kept in `journal_folder`, where a later runner with the same `weights_id`, tasks and settings
        finds it, until `forget_journal`.
        """
        self._loaded, self._tasks, self._adaptation = loaded, tasks.without_solutions(), adaptation
        self._adapts = bool(adaptation and adaptation.adapt_steps)
        self._plan = GenerationPlan(loaded, self._tasks, loaded.settings.inference)
        self._unadapted: GenerationPlan | None = None
        if self._adapts and stop_signal is not None:  # Adaptation is slow, so first give every task some answer.
            one_view = replace(loaded.settings.inference, views=1, rescore_views=0)
            self._unadapted = GenerationPlan(loaded, self._tasks, one_view, name="unadapted")
        self.total = len(self._plan.keys) + (len(self._unadapted.keys) if self._unadapted else 0)
        """The number of results when all is done."""
        self._warn()
        check_kernels(loaded.device, loaded.dtype, loaded.settings.model.head_dim)
        self.journal = None if journal_folder is None else Journal(journal_folder, self._identity(weights_id))
        self._queue = WorkQueue(world, stop_signal, self.journal)

    @property
    def done(self) -> int:
        return len(self._queue.results)

    @property
    def captures(self) -> int:
        """This rank's CUDA graphs, apart from those of adapted models."""
        return self._plan.captures

    def run(self, report: Callable[[int], None] = lambda done: None) -> None:
        """Collective. Raises `Stopped` on all ranks if one is told to stop. `report` gets the progress of all ranks."""
        queue = self._queue
        if self._unadapted is not None:
            queue.run(self._unadapted.generation_work(), self._unadapted.generate, report)
        if self._adapts:
            queue.run(self._adaptation_work(), self._adapt_and_answer, report)
        else:
            queue.run(self._plan.generation_work(), self._plan.generate, report)
            queue.run(self._plan.rescoring_work(queue.results), self._plan.rescore, report)

    def answers(self, results: Results | None = None) -> Answers:
        """The best answers from `results`, however few they are. The default is all that has been done."""
        results = self._queue.results if results is None else results
        candidates = self._plan.candidates(results)
        if self._unadapted is not None:
            for task, tests in self._unadapted.candidates(results).items():
                candidates[task] = [adapted or plain for adapted, plain in zip(candidates[task], tests, strict=True)]
        submission = {
            task: [(grids[0], grids[:2][-1]) if grids else (PLACEHOLDER, PLACEHOLDER) for grids in tests]
            for task, tests in candidates.items()
        }
        return Answers(submission, candidates)

    def _identity(self, weights_id: str) -> list[object]:
        """What the results depend on. Journals on disk are found by its hash, so an unset new setting is left out."""
        settings = self._loaded.settings
        episodes = asdict(settings.episodes)
        if episodes["augment"] is None:
            del episodes["augment"]
        inference = asdict(replace(settings.inference, generate_tokens=None))  # A user may have to lower it half-way.
        identity: list[object] = [weights_id, str(self._loaded.dtype), self._tasks.fingerprint, episodes, inference]
        if self._adaptation is not None:
            identity.append(asdict(self._adaptation))
        if self._adapts and settings.training.loss is not None:
            identity.append(settings.training.loss)
        return identity

    def _adaptation_work(self) -> list[WorkItem[TaskSet]]:
        assert self._adaptation is not None
        size, work = self._adaptation.adapt_tasks, []
        answerable = [index for index, task in enumerate(self._tasks.ids) if self._plan.keys_of(task)]
        for start in range(0, len(answerable), size):
            group = self._tasks.select(answerable[start : start + size])
            keys = [key for task in group.ids for key in self._plan.keys_of(task)]
            mean_cells = group.shapes[:, ::2].astype(float).ravel() @ group.shapes[:, 1::2].ravel() / len(group.shapes)
            work.append(WorkItem(keys, mean_cells, group))
        return work

    def _adapt_and_answer(self, groups: Sequence[TaskSet], check_cancel: CancelCheck) -> Iterator[Results]:
        assert self._adaptation is not None
        for group in groups:
            adapted = adapt(self._loaded, group, self._adaptation, check_cancel)
            plan = GenerationPlan(adapted, group, adapted.settings.inference)
            results: Results = {}
            for batch in plan.generate([item.data for item in plan.generation_work()], check_cancel):
                results |= batch
            for batch in plan.rescore([item.data for item in plan.rescoring_work(results)], check_cancel):
                results |= batch
            del adapted, plan  # Free this model before the next is made.
            yield results

    def _warn(self) -> None:
        tasks, model = self._tasks, self._loaded.settings.model
        if self._adaptation is not None and (too_large := self._plan.too_large):  # An evaluation has its own warning.
            logger.warning(
                "The model's --max-side %d leaves %s unanswered.", model.max_side, count(too_large, "test input")
            )
        if self._adapts and (idle := [task.id for task in tasks if not can_adapt_to(task, model.max_side)]):
            logger.warning(
                "There is no demonstration within --max-side %d to adapt to in %s: %s.",
                *(model.max_side, count(len(idle), "task"), some(idle)),
            )
        unknown = [task for task, key in zip(tasks.ids, tasks.keys, strict=True) if key not in self._loaded.task_rows]
        if unknown and model.task_embedding and not self._adapts:
            logger.warning(
                "The model has no embedding for %s, so it uses the one for unknown tasks: %s. "
                "`arcring solve --adapt-steps N` learns new tasks from their demonstrations.",
                *(count(len(unknown), "task"), some(unknown)),
            )
