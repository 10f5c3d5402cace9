"""--sparse-task-updates: per-task weights whose cost in a step does not grow with the number of tasks.

Every rank holds the whole tables, outside FSDP. The model has only a row for each task of a micro-batch. Those rows are
filled before its forward pass, and their gradients are collected after its backward pass.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from arcring.attention.rows import upload
from arcring.config.settings import OptimizerSettings
from arcring.optim.optimizer import adamw_update, shrink_gates, squared_norm
from arcring.runtime.world import World, gather, local, shard_rows

MOMENTS = ("exp_avg", "exp_avg_sq")


class TaskTables:
    """`weights` are the whole tables, and `slots` the model's sharded parameters of the same names."""

    def __init__(
        self, weights: Mapping[str, Tensor], slots: Mapping[str, Tensor], task_rows: int, world: World
    ) -> None:
        self._slots, self._task_rows, self._world = slots, task_rows, world
        self._device = next(iter(slots.values())).detach().device
        self.weights = {name: weight.detach().to(self._device) for name, weight in weights.items()}
        self.gradients = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        self.state = {
            f"{name}.{moment}": torch.zeros_like(self.weights[name]) for name in weights for moment in MOMENTS
        }
        self._used: set[int] = set()
        """The tasks of the step under way. All other rows of `gradients` are zero."""

    @property
    def has_gradients(self) -> bool:
        return bool(self._used)

    def _by_task(self, table: Tensor) -> Tensor:
        return table.view(self._task_rows, -1)

    def _index(self, rows: Sequence[int]) -> Tensor:
        return upload(np.array(rows, np.int64), self._device)

    @torch.no_grad()
    def fill_slots(self, rows: Sequence[int]) -> None:
        index = self._index(rows)
        for name, slots in self._slots.items():
            whole = self.weights[name].new_zeros(slots.shape)
            chosen = self._by_task(self.weights[name]).index_select(0, index)
            whole.view(-1)[: chosen.numel()] = chosen.view(-1)
            ours = shard_rows(len(whole), self._world.rank, self._world.size)
            local(slots).copy_(whole[ours.start : ours.stop])

    @torch.no_grad()
    def collect_gradients(self, rows: Sequence[int]) -> None:
        """Collective."""
        index = self._index(rows)
        sharded = {name: slots.grad for name, slots in self._slots.items() if slots.grad is not None}
        for name, gradient in gather(sharded, self._world).items():
            summed = self._by_task(self.gradients[name])
            summed.index_add_(0, index, gradient.reshape(-1, summed.shape[1])[: len(rows)].to(self._device))
            self._slots[name].grad = None
        self._used.update(rows)

    def find_gradients(self) -> None:
        """Find out which tasks have gradients, after `gradients` were loaded from a checkpoint."""
        for gradient in self.gradients.values():
            self._used.update(self._by_task(gradient).any(1).nonzero()[:, 0].tolist())

    def squared_norm(self) -> Tensor:
        """The gradients' squared norm on rank 0, and zero elsewhere, so that a sum over ranks counts it once."""
        index = self._index(sorted(self._used) if self._world.is_main else [])
        return squared_norm([self._by_task(each).index_select(0, index) for each in self.gradients.values()])

    @torch.no_grad()
    def update(self, settings: OptimizerSettings, lr: float, factor: float | None, number: int) -> None:
        """Apply AdamW's step `number` to the used rows, with gradients times `factor`. None only clears them."""
        index, lr = self._index(sorted(self._used)), lr * settings.embedding_lr_scale
        for name in self.weights:
            gradient = self._by_task(self.gradients[name])
            if factor is not None:
                tables = [self.weights[name], *(self.state[f"{name}.{moment}"] for moment in MOMENTS)]
                weight, first, second = (self._by_task(table).index_select(0, index) for table in tables)
                scaled = gradient.index_select(0, index).mul_(factor)
                adamw_update([weight], [scaled], [first], [second], settings, lr, weight_decay=0.0, number=number)
                if name.endswith("task_gates"):
                    shrink_gates(weight, settings, lr)
                for table, updated in zip(tables, (weight, first, second), strict=True):
                    self._by_task(table).index_copy_(0, index, updated)
            gradient.index_fill_(0, index, 0)
        self._used.clear()
