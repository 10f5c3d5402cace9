"""The baseline for pretrained models: plain Transformers under DDP, with the same cut vocabulary."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from arcring.bench.reference import PaddedBatch, pad_episodes
from arcring.bench.workload import Step, Workload
from arcring.data.batches import NO_TARGET
from arcring.data.episodes import Episode
from arcring.errors import UserError


class DdpStep:
    """Each rank takes every Nth episode, as from a `DistributedSampler`, in one padded batch or one at a time."""

    def __init__(self, workload: Workload, pads: bool) -> None:
        self._workload, self._pads, self._model = workload, pads, workload.reference_model()
        self._optimizer, world = workload.plain_optimizer(self._model), workload.world
        if workload.settings.training.batch_size < 2 * world.size - 1:  # Half a batch may warm up.
            raise UserError(f"DDP needs episodes for every rank. Give a --batch-size of {2 * world.size} or more.")
        if world.size > 1:
            self._model = nn.parallel.DistributedDataParallel(
                self._model, process_group=world.group, gradient_as_bucket_view=True
            )

    def prepare_step(self, episodes: Sequence[Episode]) -> Step:
        tokenizer, world = self._workload.family.tokenizer, self._workload.world
        own = episodes[world.rank :: world.size]
        groups = [own] if self._pads else [[episode] for episode in own]
        targets = int((tokenizer.packed(episodes).targets != NO_TARGET).sum())
        return partial(self._step, [pad_episodes(each, tokenizer).to(world.device) for each in groups], targets)

    def _step(self, batches: list[PaddedBatch], targets: int) -> tuple[float, float]:
        workload, world = self._workload, self._workload.world
        total = torch.zeros(1, device=world.device)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else getattr(self._model, "no_sync", nullcontext)():
                with workload.autocast():
                    loss = batch.summed_loss(batch.logits(workload.family, self._model), workload.settings)
                loss.backward()
            total += loss.detach()
        if world.size > 1:
            dist.all_reduce(total, group=world.group)
        return total.item() / targets, self._optimizer.step(workload.settings.optim.lr, world.size / targets)
