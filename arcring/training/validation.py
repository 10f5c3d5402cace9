"""Teacher-forced validation through the ring."""

from collections.abc import Mapping
from contextlib import closing

import torch

from arcring.config.settings import Settings
from arcring.data.batches import MicroBatch, fitted, micro_batch
from arcring.data.episodes import NULL_TASK_ROW, Episode, fits, query_episodes
from arcring.data.loader import prefetch
from arcring.inference.loading import LoadedModel
from arcring.models.family import family_of
from arcring.optim.metrics import Metrics
from arcring.optim.step import Learner
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import Topology, World
from arcring.tasks.task import TaskSet
from arcring.telemetry.console import Progress


def validation_episodes(tasks: TaskSet, settings: Settings, task_rows: Mapping[str, int]) -> list[Episode]:
    """Each test pair that has a solution and fits the model, in its plain view."""
    tokenizer = family_of(settings).tokenizer
    episodes = [
        episode._replace(answer=pair.output)
        for task, key in zip(tasks, tasks.keys, strict=True)
        for pair in task.tests
        if pair.output is not None and fits(pair, settings.model.max_side)
        for episode in query_episodes(
            task, pair.input, 1, task_rows.get(key, NULL_TASK_ROW), settings.model, settings.episodes
        )
    ]
    return [episode for each in episodes if (episode := fitted(each, tokenizer))]


@torch.no_grad()
def validate(
    loaded: LoadedModel,
    episodes: list[Episode],
    world: World,
    topology: Topology,
    stop_signal: StopSignal,
) -> Metrics:
    """Collective. Every rank has the whole model, so only the ring communicates."""
    loaded.family.prepare_device(world.device)
    learner, size = Learner(loaded.family, loaded.model, world), loaded.settings.training.batch_size

    def prepare(start: int) -> MicroBatch:
        budget = loaded.settings.speed.token_budget
        return micro_batch(episodes[start : start + size], loaded.family.tokenizer, topology, budget)

    starts = range(0, len(episodes), size)
    with closing(prefetch(prepare, starts)) as prepared, Progress(len(episodes), 0, "validate", "example") as progress:
        for start, micro in zip(starts, prepared, strict=True):
            for _ in learner.losses(micro):
                world.stop_if_asked(stop_signal)
            progress.update(start + len(micro.lengths))
    return learner.metrics.take()
