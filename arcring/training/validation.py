"""Teacher-forced validation through the ring."""

from collections.abc import Mapping

import torch

from arcring.config.settings import Settings
from arcring.data.episodes import NULL_TASK_ROW, Episode, fits, query_episodes
from arcring.data.tasks import TaskSet
from arcring.model.transformer import Transformer
from arcring.runtime.stopping import StopWatch
from arcring.runtime.world import World
from arcring.training.batches import micro_batch
from arcring.training.tally import Tally, Totals
from arcring.training.topology import Topology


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
    model: Transformer, episodes: list[Episode], settings: Settings, world: World, topology: Topology, watch: StopWatch
) -> Totals:
    """Collective. `model` is a whole copy, so only the ring communicates."""
    tally, size = Tally(world), settings.training.batch_size
    for start in range(0, len(episodes), size):
        world.stop_if_asked(watch)
        micro = micro_batch(episodes[start : start + size], model.tokenizer, topology, settings.speed.token_budget)
        tally.begin(micro)
        for batch in micro.passes:
            batch = batch.to(world.device)
            tally.summed_loss(model(batch.encoder, batch.decoder, batch.attention()), batch)
    return tally.take()
