"""All the jobs of one solve, in an order that leaves good answers wherever it is cut short."""

import logging
from dataclasses import asdict, replace
from functools import partial

import torch

from arcring.inference.adaptation import adapt, can_teach
from arcring.inference.answers import describe_work, warn_of_unknown_tasks
from arcring.inference.journal import Results
from arcring.inference.loading import LoadedModel
from arcring.inference.options import AdaptationSettings
from arcring.inference.packed import CancelCheck
from arcring.inference.plan import Answers, GenerationPlan, submit
from arcring.inference.work_queue import WorkItem, WorkQueue
from arcring.tasks.task import TaskSet
from arcring.tasks.values import count, some

logger = logging.getLogger(__name__)


class SolveJob:
    def __init__(
        self, trained: LoadedModel, tasks: TaskSet, adaptation: AdaptationSettings, device: torch.device, may_stop: bool
    ) -> None:
        """If the work `may_stop` early, tasks get one plain answer each before the slow adaptation to any starts."""
        self._trained, self._adaptation, self._device = trained, adaptation, device
        self._tasks = tasks = tasks.without_solutions()
        model, run = trained.model(device, trained.dtype(device)), trained.settings
        self._exam = GenerationPlan(model, tasks, trained.task_rows, run.episodes, run.inference)
        self._stopgap: GenerationPlan | None = None
        if adaptation.adapt_steps and may_stop:
            once = replace(run.inference, views=1, rescore_views=0)
            self._stopgap = GenerationPlan(model, tasks, trained.task_rows, run.episodes, once, name="unadapted")
        self.total = len(self._exam.keys) + (len(self._stopgap.keys) if self._stopgap else 0)
        self.identity = [
            *describe_work(model, trained.identity, tasks, run.episodes, run.inference),
            asdict(adaptation),
        ]
        self._warn()

    def run(self, queue: WorkQueue) -> None:
        if self._stopgap is not None:
            queue.run(self._stopgap.generation_jobs())
        if self._adaptation.adapt_steps:
            queue.run(self._adaptation_jobs())
        else:
            queue.run(self._exam.generation_jobs())
            queue.run(self._exam.rescoring_jobs(queue.results))

    def answers(self, results: Results) -> Answers:
        answers = self._exam.answers(results)
        if self._stopgap is None:
            return answers
        candidates = {
            task: [adapted or plain for adapted, plain in zip(answers.candidates[task], tests, strict=True)]
            for task, tests in self._stopgap.answers(results).candidates.items()
        }
        return Answers(submit(candidates), candidates, answers.too_large)

    def _adaptation_jobs(self) -> list[WorkItem]:
        asked = [index for index, task in enumerate(self._tasks.ids) if self._exam.keys_of(task)]
        jobs = []
        for start in range(0, len(asked), self._adaptation.adapt_tasks):
            group = self._tasks.select(asked[start : start + self._adaptation.adapt_tasks])
            keys = [key for task in group.ids for key in self._exam.keys_of(task)]
            mean_cells = group.shapes[:, ::2].astype(float).ravel() @ group.shapes[:, 1::2].ravel() / len(group.shapes)
            jobs.append(WorkItem(keys, mean_cells, partial(self._adapt_and_answer, group)))
        return jobs

    def _adapt_and_answer(self, group: TaskSet, check_cancel: CancelCheck) -> Results:
        model, rows = adapt(self._trained, group, self._adaptation, self._device, check_cancel)
        exam = GenerationPlan(model, group, rows, self._trained.settings.episodes, self._trained.settings.inference)
        results: Results = {}
        for job in exam.generation_jobs():
            results |= job.compute(check_cancel)
        for job in exam.rescoring_jobs(results):
            results |= job.compute(check_cancel)
        return results

    def _warn(self) -> None:
        max_side = self._trained.settings.model.max_side
        if too_large := self._exam.too_large:
            logger.warning("The model's --max-side %d leaves %s unanswered.", max_side, count(too_large, "test input"))
        if not self._adaptation.adapt_steps:
            warn_of_unknown_tasks(self._exam.model, self._tasks, self._trained.task_rows)
        elif idle := [task.id for task in self._tasks if not can_teach(task, max_side)]:
            logger.warning(
                "There is no demonstration within --max-side %d to adapt to in %s: %s.",
                *(max_side, count(len(idle), "task"), some(idle)),
            )
