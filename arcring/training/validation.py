"""Teacher-forced validation through the ring."""

from collections.abc import Mapping
from contextlib import closing

import torch

from arcring.config.settings import Settings
from arcring.data.batches import MicroBatch, micro_batch
from arcring.data.episodes import NULL_TASK_ROW, Episode, fits, query_episodes
from arcring.data.loader import prefetch
from arcring.data.tokenizer import Tokenizer
from arcring.inference.loading import LoadedModel
from arcring.model.building import run_model
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import Topology, World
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
    settings, tokenizer = loaded.settings, Tokenizer(loaded.settings.model)
    metrics, size = MetricsAccumulator(world, settings), settings.training.batch_size

    def prepare(start: int) -> MicroBatch:
        return micro_batch(episodes[start : start + size], tokenizer, topology, settings.speed.token_budget)

    with closing(prefetch(prepare, range(0, len(episodes), size))) as micro_batches:
        for micro in micro_batches:
            world.stop_if_asked(stop_signal)
            metrics.begin(micro)
            for batch in micro.passes:
                batch = batch.to(world.device)
                metrics.summed_loss(run_model(loaded.model, batch.encoder, batch.decoder, batch.attention()), batch)
    return metrics.take()
