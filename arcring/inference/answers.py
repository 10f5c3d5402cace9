"""Answer a set of tasks on all ranks."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from arcring.config.settings import EpisodeSettings, InferenceSettings
from arcring.inference.journal import Journal, forget_journal
from arcring.inference.plan import Answers, GenerationPlan
from arcring.inference.work_queue import WorkQueue
from arcring.model.transformer import Transformer
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import World
from arcring.tasks.task import TaskSet
from arcring.tasks.values import count, some

__all__ = ["Answers", "answer_tasks", "describe_work", "forget_journal", "warn_of_unknown_tasks"]

logger = logging.getLogger(__name__)


def answer_tasks(
    model: Transformer,
    tasks: TaskSet,
    *,
    task_rows: Mapping[str, int],
    episodes: EpisodeSettings,
    settings: InferenceSettings,
    world: World,
    stop_signal: StopSignal | None,
    journal: Path | None,
    identity: str,
    progress: Callable[[int, int], None] | None = None,
) -> Answers:
    """Collective. Every rank gets the same answers, whatever their number and however often the work was stopped.

    `model` is unsharded, `identity` names its weights, and `task_rows` maps `Task.key` to a row of its task embedding.
    Raises `Stopped` on all ranks when one rank's `watch` asks for it. The next call finds the finished work in the
    folder `journal`, until `forget_journal`. `progress` is told the episodes done by all ranks, and their total.
    """
    warn_of_unknown_tasks(model, tasks, task_rows)
    exam = GenerationPlan(model, tasks, task_rows, episodes, settings)
    kept = None if journal is None else Journal(journal, describe_work(model, identity, tasks, episodes, settings))
    queue = WorkQueue(world, stop_signal, kept, lambda done: progress(done, len(exam.keys)) if progress else None)
    queue.run(exam.generation_jobs())
    queue.run(exam.rescoring_jobs(queue.results))
    return exam.answers(queue.results)


def describe_work(
    model: Transformer, identity: str, tasks: TaskSet, episodes: EpisodeSettings, settings: InferenceSettings
) -> list[object]:
    """What a journal's results depend on. Not the size of batches, which a user may have to lower half-way."""
    inference = asdict(replace(settings, generate_tokens=None))
    return [identity, str(model.feature_embedding.dtype), tasks.fingerprint, asdict(episodes), inference]


def warn_of_unknown_tasks(model: Transformer, tasks: TaskSet, task_rows: Mapping[str, int]) -> None:
    unknown = [task for task, key in zip(tasks.ids, tasks.keys, strict=True) if key not in task_rows]
    if unknown and model.settings.task_embedding:
        logger.warning(
            "The model has no embedding for %s, so it uses the one for unknown tasks: %s. "
            "`arcring solve --adapt-steps N` learns new tasks from their demonstrations.",
            *(count(len(unknown), "task"), some(unknown)),
        )
