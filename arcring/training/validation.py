"""Teacher-forced validation through the ring."""

from collections.abc import Mapping

import torch

from arcring.config.settings import Settings
from arcring.data.batches import micro_batch
from arcring.data.episodes import NULL_TASK_ROW, Episode, fits, query_episodes
from arcring.inference.loading import LoadedModel
from arcring.runtime.stopping import StopSignal
from arcring.runtime.topology import Topology
from arcring.runtime.world import World
from arcring.tasks.task import TaskSet
from arcring.training.metrics import Metrics, MetricsAccumulator


def validation_episodes(tasks: TaskSet, settings: Settings, task_rows: Mapping[str, int]) -> list[Episode]:
    """Each test pair that has a solution and fits the model, in its plain view."""
    return [
        episode._replace(answer=pair.output)
        for task, key in zip(tasks, tasks.keys, strict=True)
        for pair in task.tests
        if pair.output is not None and fits(pair, settings.model.max_side)
        for episode in query_episodes(
            task, pair.input, 1, task_rows.get(key, NULL_TASK_ROW), settings.model, settings.episodes
        )
    ]


@torch.no_grad()
def validate(
    loaded: LoadedModel,
    episodes: list[Episode],
    world: World,
    topology: Topology,
    stop_signal: StopSignal,
) -> Metrics:
    """Collective. Every rank has the whole model, so only the ring communicates."""
    model, settings = loaded.model, loaded.settings
    metrics, size = MetricsAccumulator(world, settings), settings.training.batch_size
    for start in range(0, len(episodes), size):
        world.stop_if_asked(stop_signal)
        micro = micro_batch(episodes[start : start + size], model.tokenizer, topology, settings.speed.token_budget)
        metrics.begin(micro)
        for batch in micro.passes:
            batch = batch.to(world.device)
            metrics.summed_loss(model(batch.encoder, batch.decoder, batch.attention()), batch)
    return metrics.take()
