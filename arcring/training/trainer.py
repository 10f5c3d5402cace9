"""A sharded model with its optimizer: accumulate micro-batches, then update."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from arcring.checkpoint import Checkpoint
from arcring.config.settings import Settings
from arcring.data.batches import MicroBatch, micro_batch
from arcring.data.episodes import Episode
from arcring.data.loader import default_workers, load_batches
from arcring.data.sampler import Sampler
from arcring.data.tokenizer import Tokenizer
from arcring.model.building import build_model, load_model, require_same_tensors, run_model, saved_buffers
from arcring.optim.optimizer import Optimizer, squared_norm
from arcring.runtime.precision import compute_dtype
from arcring.runtime.shards import gather
from arcring.runtime.topology import Topology
from arcring.runtime.world import World
from arcring.tasks.draws import derive_seed
from arcring.telemetry.machine import PhaseTimer
from arcring.training.metrics import Metrics, MetricsAccumulator
from arcring.training.parallelize import parallelize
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
        self.model = (
            build_model(settings, task_rows) if weights is None else load_model(settings, task_rows, dict(weights))
        )
        parallelize(self.model, settings, world)
        self._dtype = compute_dtype(settings.speed.precision, world.device)
        self._buffer_names = list(saved_buffers(self.model))
        self._share_buffers()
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
                logits = run_model(self.model, batch.encoder, batch.decoder, batch.attention(), self._dtype)
                loss = self.metrics.summed_loss(logits, batch)
            with self.timer("backward"):
                loss.backward()
        self._share_buffers()

    def _buffers(self) -> dict[str, Tensor]:
        return {name: self.model.get_buffer(name) for name in self._buffer_names}

    def _share_buffers(self) -> None:
        """As in DDP, all ranks take rank 0's buffers. So a checkpoint's one copy is all their state."""
        for buffer in self._buffers().values() if self.world.size > 1 else ():
            shared = buffer.detach().contiguous()
            dist.broadcast(shared.view(-1).view(torch.uint8), src=0)
            buffer.detach().copy_(shared)

    def update(self, lr: float, earlier: Metrics = Metrics()) -> tuple[Metrics, float]:
        """End a step. Returns its metrics and the mean loss's gradient norm. If that is not finite, nothing changes.

        `earlier` are metrics taken in the middle of the step. Only here does the host wait for the device.
        """
        with self.timer("optimizer"):
            metrics, squares = self.metrics.take_with(squared_norm(self.optimizer.gradients()))
            metrics = earlier + metrics
            return metrics, self.optimizer.step(lr, 1 / metrics.target_tokens, math.sqrt(squares))

    def load(self, checkpoint: Checkpoint, with_gradients: bool) -> None:
        """Take the weights and the optimizer's state, and the gradients of a step that was under way."""
        ours = self.optimizer.parameters | self._buffers()
        saved = {
            name.removeprefix("model."): shape for name, shape in checkpoint.shapes.items() if name.startswith("model.")
        }
        require_same_tensors(self.settings, ours, saved)
        if with_gradients:
            self.optimizer.gradients()  # This makes room for them.
        tensors = self.tensors()
        # An average that this launch turns on starts from the trained weights.
        new = [name for name in tensors if name.startswith("ema.") and name not in checkpoint.shapes]
        checkpoint.load({name.replace("ema.", "model.", 1): tensors.pop(name) for name in new})
        checkpoint.load(tensors)

    def gradients(self) -> dict[str, Tensor]:
        return {name: each.grad for name, each in self.optimizer.parameters.items() if each.grad is not None}

    def whole_weights(self, averaged: bool) -> dict[str, Tensor]:
        """Collective. The parameters and buffers, unsharded."""
        parameters = self.optimizer.parameters | (self.optimizer.averaged if averaged else {})
        return gather(parameters, self.world) | {name: each.detach().clone() for name, each in self._buffers().items()}

    def tensors(self, gradients: bool = True) -> dict[str, Tensor]:
        """All that a checkpoint holds of this trainer."""
        optimizer = self.optimizer
        groups = {
            "model": optimizer.parameters | self._buffers(),
            "ema": optimizer.averaged,
            "optimizer": optimizer.state,
            "grad": self.gradients() if gradients else {},
        }
        return {f"{group}.{name}": tensor for group, named in groups.items() for name, tensor in named.items()}
