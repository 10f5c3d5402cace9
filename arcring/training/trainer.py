"""A sharded model with its optimizer: accumulate micro-batches, then update."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from arcring.checkpoint import Checkpoint
from arcring.config.settings import Settings
from arcring.data.batches import MicroBatch, micro_batch
from arcring.data.episodes import Episode
from arcring.data.loader import default_workers, load_batches
from arcring.data.sampler import Sampler
from arcring.errors import UserError
from arcring.models.family import family_of, parameters_in, saved_buffers
from arcring.optim.optimizer import Optimizer, gradient_factor
from arcring.optim.step import Learner
from arcring.runtime.device import compute_dtype
from arcring.runtime.world import Topology, World, gather
from arcring.tasks.draws import derive_seed
from arcring.telemetry.machine import PhaseTimer
from arcring.training.capacity import require_room
from arcring.training.parallelize import parallelize
from arcring.training.schedule import EpisodeRange
from arcring.training.task_tables import TaskTables

GATHERED_AT_ONCE = 1 << 24
"""About how many parameters are gathered at once. Gathering needs room for a second copy of them."""


class Trainer(Learner):
    def __init__(
        self,
        settings: Settings,
        world: World,
        topology: Topology,
        task_rows: int = 1,
        weights: Iterable[tuple[str, Tensor]] | None = None,
    ) -> None:
        family = family_of(settings)
        family.prepare_device(world.device)
        world.on_all(lambda: require_room(family, task_rows, world))
        make = family.build_to_shard if weights is None else partial(family.load, weights=dict(weights))
        dtype = compute_dtype(settings.speed.precision, world.device)
        super().__init__(family, make(task_rows), world, dtype)
        self.topology = topology
        self.timer = self._timed = PhaseTimer(world.device)
        self.parameter_count = parameters_in([self.model])
        tables = self._take_task_tables(task_rows) if settings.optim.sparse_task_updates else {}
        parallelize(self.model, family, world)
        slots = {name: self.model.get_parameter(name) for name in tables}
        self._tables = TaskTables(tables, slots, task_rows, world) if tables else None
        self._buffer_names = list(saved_buffers(self.model))
        self._share_buffers()
        ignored = {*tables, *family.base_weights(self.model)}
        self.optimizer = Optimizer(self.model, settings.optim, world, settings.speed.precision, ignored)

    def _take_task_tables(self, task_rows: int) -> dict[str, Tensor]:
        """Replace the model by one that has rows only for the tasks of a micro-batch, and return the whole tables."""
        weights = dict(self.model.named_parameters()) | saved_buffers(self.model)
        tables = {name: weights[name] for name in self.family.rows_per_task() if name in weights}
        if fixed := [name for name, table in tables.items() if not table.requires_grad]:
            raise UserError(f"--sparse-task-updates needs every per-task tensor to be trained, and {fixed[0]} is not.")
        slots = min(task_rows, self.settings.training.batch_size)
        self.model = self.family.load(slots, self.family.with_task_rows(weights, range(slots)))
        return tables

    def prepare(self, episodes: Sequence[Episode], topology: Topology | None = None) -> MicroBatch:
        rows = sorted({episode.task_row for episode in episodes}) if self._tables else []
        if slots := {row: slot for slot, row in enumerate(rows)}:
            episodes = [episode._replace(task_row=slots[episode.task_row]) for episode in episodes]
        micro = micro_batch(
            episodes, self.family.tokenizer, topology or self.topology, self.settings.speed.token_budget
        )
        return replace(micro, task_rows=rows)

    @contextmanager
    def batches(
        self, sampler: Sampler, spans: Iterable[EpisodeRange]
    ) -> Iterator[Iterator[tuple[EpisodeRange, MicroBatch]]]:
        """Each of `spans` with its micro-batch, prepared ahead."""
        unconnected = replace(self.topology, group=None)  # A process group cannot travel back from a worker.

        def prepare(span: EpisodeRange) -> MicroBatch:
            return self.prepare(sampler.episodes(span.start, span.stop), unconnected)

        def connect(micro: MicroBatch) -> MicroBatch:
            return replace(micro, passes=[replace(batch, topology=self.topology) for batch in micro.passes])

        workers = self.settings.launch.data_workers
        workers = default_workers(self.world) if workers is None else workers
        with load_batches(prepare, spans, workers, self.world.device) as prepared:
            yield ((span, connect(micro)) for span, micro in prepared)

    def accumulate(self, micro: MicroBatch, number: int) -> None:
        """Add a micro-batch's gradients. `number` is its first episode's number, and seeds the dropout masks."""
        seed = derive_seed("dropout", self.settings.training.seed, number, self.world.rank)
        (torch.cuda.manual_seed if self.world.device.type == "cuda" else torch.default_generator.manual_seed)(seed)
        if self._tables:
            self._tables.fill_slots(micro.task_rows)
        self.backward(micro)
        if self._tables:
            self._tables.collect_gradients(micro.task_rows)
        self._share_buffers()

    def _buffers(self) -> dict[str, Tensor]:
        return {name: self.model.get_buffer(name) for name in self._buffer_names}

    def _unsharded(self) -> dict[str, Tensor]:
        """The model's tensors of which each rank has a whole copy."""
        return self._buffers() | (self._tables.weights if self._tables else {})

    def _share_buffers(self) -> None:
        """As in DDP, all ranks take rank 0's buffers. So a checkpoint's one copy is all their state."""
        for buffer in self._buffers().values() if self.world.size > 1 else ():
            shared = buffer.detach().contiguous()
            dist.broadcast(shared.view(-1).view(torch.uint8), src=0, group=self.world.group)
            buffer.detach().copy_(shared)

    def _squared_norm(self) -> Tensor:
        return super()._squared_norm() + (self._tables.squared_norm() if self._tables else 0)

    def _apply(self, lr: float, scale: float, unscaled_norm: float) -> float:
        norm = super()._apply(lr, scale, unscaled_norm)
        if self._tables:
            factor = gradient_factor(self.settings.optim, scale, norm) if math.isfinite(norm) else None
            self._tables.update(self.settings.optim, lr, factor, self.optimizer.updates)
        return norm

    def load_weights(self, checkpoint: Checkpoint, averaged: bool) -> None:
        """Read this rank's shards of the weights. Their moving average starts from them."""
        ours, stored = self.optimizer.parameters | self._unsharded(), checkpoint.weight_names(averaged)
        self.family.require_same_tensors(ours, {name: checkpoint.shapes[stored[name]] for name in stored})
        checkpoint.load({stored[name]: tensor for name, tensor in ours.items()})
        for name, average in self.optimizer.averaged.items():
            average.copy_(ours[name].detach())

    def load(self, checkpoint: Checkpoint, with_gradients: bool) -> None:
        """Take the weights and the optimizer's state, and the gradients of a step that was under way."""
        self.load_weights(checkpoint, averaged=False)
        if with_gradients:
            self.optimizer.gradients()  # This makes room for them.
        tensors = self.tensors()
        if self._tables and with_gradients:
            tensors |= {f"grad.{name}": gradient for name, gradient in self._tables.gradients.items()}
        # An average that this launch turns on is not stored, and stays at the trained weights.
        new = [name for name in tensors if name.startswith("ema.") and name not in checkpoint.shapes]
        checkpoint.load({name: tensors[name] for name in tensors if not name.startswith("model.") and name not in new})
        if self._tables and with_gradients:
            self._tables.find_gradients()

    def gradients(self) -> dict[str, Tensor]:
        return {name: each.grad for name, each in self.optimizer.parameters.items() if each.grad is not None}

    def whole_weights(self, averaged: bool) -> dict[str, Tensor]:
        """Collective. The unsharded parameters, cast to the compute dtype, and the buffers."""
        whole, part = {name: each.detach().clone() for name, each in self._unsharded().items()}, {}
        parameters = self.optimizer.parameters | (self.optimizer.averaged if averaged else {})
        for number, name in enumerate(parameters, 1):
            part[name] = parameters[name]
            if number == len(parameters) or sum(each.numel() for each in part.values()) > GATHERED_AT_ONCE:
                whole |= {name: each.to(self.dtype) for name, each in gather(part, self.world).items()}
                part = {}
        return whole

    def tensors(self, gradients: bool = True) -> dict[str, Tensor]:
        """All that a checkpoint holds of this trainer."""
        optimizer = self.optimizer
        groups = {
            "model": optimizer.parameters | self._unsharded(),
            "ema": optimizer.averaged,
            "optimizer": optimizer.state,
            "grad": self.gradients() if gradients else {},
        }
        if self._tables:
            groups["optimizer"] = optimizer.state | self._tables.state
            groups["grad"] |= self._tables.gradients if gradients and self._tables.has_gradients else {}
        return {f"{group}.{name}": tensor for group, named in groups.items() for name, tensor in named.items()}
