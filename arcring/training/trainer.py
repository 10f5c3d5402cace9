"""A sharded model with its optimizer: accumulate micro-batches, then update."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from arcring.config.settings import Settings
from arcring.data.batches import MicroBatch, micro_batch
from arcring.data.episodes import Episode
from arcring.data.loader import default_workers, load_batches
from arcring.data.sampler import Sampler
from arcring.data.tokenizer import Tokenizer
from arcring.model.transformer import Transformer
from arcring.optim.optimizer import Optimizer, squared_norm
from arcring.runtime.shards import fill, gather
from arcring.runtime.topology import Topology
from arcring.runtime.world import World
from arcring.tasks.draws import derive_seed
from arcring.telemetry.machine import PhaseTimer
from arcring.training.metrics import Metrics, MetricsAccumulator
from arcring.training.parallelize import shard
from arcring.training.schedule import EpisodeRange


class Trainer:
    """Gradients are those of the summed loss until `update` divides them by the step's number of target tokens."""

    def __init__(
        self,
        settings: Settings,
        world: World,
        topology: Topology,
        task_rows: int = 1,
        weights: Iterable[tuple[str, Tensor]] | None = None,
    ) -> None:
        self.settings, self.world, self.topology = settings, world, topology
        self.tokenizer = Tokenizer(settings.model)
        self.model = Transformer(settings.model, task_rows, settings.training.dropout, settings.speed.recompute)
        shard(self.model, world, settings.speed, settings.launch.cpu_offload)
        initial = self.model.initial_weights(settings.training.seed) if weights is None else weights
        fill(dict(self.model.named_parameters()), initial, world)
        if settings.speed.compile:
            self.model.compile_blocks()
        self.optimizer = Optimizer(self.model, settings.optim, world, settings.speed.precision)
        self.metrics = MetricsAccumulator(world, settings)
        self.timer = PhaseTimer(world.device)

    def prepare(self, episodes: Sequence[Episode]) -> MicroBatch:
        return micro_batch(episodes, self.tokenizer, self.topology, self.settings.speed.token_budget)

    @contextmanager
    def batches(
        self, sampler: Sampler, spans: Iterable[EpisodeRange]
    ) -> Iterator[Iterator[tuple[EpisodeRange, MicroBatch]]]:
        """Each of `spans` with its micro-batch, prepared ahead."""
        unconnected = replace(self.topology, group=None)  # A process group cannot travel back from a worker.

        def prepare(span: EpisodeRange) -> MicroBatch:
            episodes = sampler.episodes(span.start, span.stop)
            return micro_batch(episodes, self.tokenizer, unconnected, self.settings.speed.token_budget)

        def connect(micro: MicroBatch) -> MicroBatch:
            return replace(micro, passes=[replace(batch, topology=self.topology) for batch in micro.passes])

        workers = self.settings.launch.data_workers
        workers = default_workers(self.world) if workers is None else workers
        with load_batches(prepare, spans, workers, self.world.device) as prepared:
            yield ((span, connect(micro)) for span, micro in prepared)

    def accumulate(self, micro: MicroBatch, number: int) -> None:
        """Add a micro-batch's gradients. `number`, that of its first episode, decides the dropout masks."""
        seed = derive_seed("dropout", self.settings.training.seed, number, self.world.rank)
        (torch.cuda.manual_seed if self.world.device.type == "cuda" else torch.default_generator.manual_seed)(seed)
        self.metrics.begin(micro)
        for batch in micro.passes:
            with self.timer("forward"):
                batch = batch.to(self.world.device)
                loss = self.metrics.summed_loss(self.model(batch.encoder, batch.decoder, batch.attention()), batch)
            with self.timer("backward"):
                loss.backward()

    def update(self, lr: float, earlier: Metrics = Metrics()) -> tuple[Metrics, float]:
        """End a step. Returns its metrics and the mean loss's gradient norm. If that is not finite, nothing changes.

        `earlier` are metrics taken in the middle of the step. Only here does the host wait for the device.
        """
        with self.timer("optimizer"):
            metrics, squares = self.metrics.take_with(squared_norm(self.optimizer.gradients()))
            metrics = earlier + metrics
            return metrics, self.optimizer.step(lr, 1 / metrics.target_tokens, math.sqrt(squares))

    def gradients(self) -> dict[str, Tensor]:
        return {name: each.grad for name, each in self.optimizer.parameters.items() if each.grad is not None}

    def whole_weights(self, averaged: bool) -> dict[str, Tensor]:
        return gather((averaged and self.optimizer.averaged) or self.optimizer.parameters, self.world)

    def tensors(self, gradients: bool = True) -> dict[str, Tensor]:
        """All that a checkpoint holds of this trainer."""
        optimizer = self.optimizer
        groups = {
            "model": optimizer.parameters,
            "ema": optimizer.averaged,
            "optimizer": optimizer.state,
            "grad": self.gradients() if gradients else {},
        }
        return {f"{group}.{name}": tensor for group, named in groups.items() for name, tensor in named.items()}
