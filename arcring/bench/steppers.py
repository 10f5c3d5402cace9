"""Ways to make one optimizer step on a batch. Each returns the mean loss and the gradient's norm."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from arcring.bench import peers
from arcring.bench.reference import GROUP_TOKENS, PaddedBatch, heads_first, pad_episodes, tokens_first
from arcring.bench.workload import Workload
from arcring.data.batches import NO_TARGET, Attend, Attention, micro_batch
from arcring.data.episodes import Episode
from arcring.errors import UserError
from arcring.optim.optimizer import Optimizer
from arcring.optim.step import Learner
from arcring.runtime.world import Topology, World
from arcring.training.trainer import Trainer

Step = Callable[[], tuple[float, float]]
Losses = Callable[[], Iterator[Tensor]]  # The summed loss of each forward pass.
Passes = Callable[[Workload, nn.Module, Sequence[Episode]], Losses]

GPU_GROUP_TOKENS = 4 * GROUP_TOKENS


def trainer_step(trainer: Trainer, episodes: Sequence[Episode]) -> Step:
    micro = trainer.prepare(episodes)

    def step() -> tuple[float, float]:
        trainer.accumulate(micro, 0)
        metrics, grad_norm = trainer.update(trainer.settings.optim.lr)
        return metrics.loss / metrics.target_tokens, grad_norm

    return step


class PlainStepper:
    """A whole model and optimizer on each rank. Where ranks work together, one all-reduce adds up their gradients."""

    def __init__(self, workload: Workload, passes: Passes, together: bool) -> None:
        self.workload, self.passes, self.together = workload, passes, together and workload.world.size > 1
        self.model = workload.plain_model()
        self.optimizer = Optimizer(
            self.model, workload.settings.optim, World(workload.world.device), workload.settings.speed.precision
        )

    def __call__(self, episodes: Sequence[Episode]) -> Step:
        targets = int((self.workload.family.tokenizer.packed(episodes).targets != NO_TARGET).sum())
        return partial(self._step, self.passes(self.workload, self.model, episodes), targets)

    def _step(self, losses: Losses, targets: int) -> tuple[float, float]:
        device, dtype = self.workload.world.device, self.workload.dtype
        total = torch.zeros(1, device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            for loss in losses():
                with torch.autocast(device.type, enabled=False):
                    loss.backward()
                total += loss.detach()
        if self.together:
            parts = [each.view(-1) for each in (total, *self.optimizer.gradients())]
            flat = torch.cat(parts)
            dist.all_reduce(flat)
            torch._foreach_copy_(parts, flat.split([len(each) for each in parts]))
        return total.item() / targets, self.optimizer.step(self.workload.settings.optim.lr, 1 / targets)


def packed_passes(topology: Topology, workload: Workload, model: nn.Module, episodes: Sequence[Episode]) -> Losses:
    micro = micro_batch(episodes, workload.family.tokenizer, topology, workload.settings.speed.token_budget)
    return partial(Learner(workload.family, model, World(workload.world.device)).losses, micro)


def padded_passes(workload: Workload, model: nn.Module, episodes: Sequence[Episode]) -> Losses:
    groups = list(_row_groups(pad_episodes(episodes, workload.family.tokenizer), workload))
    return lambda: (rows.summed_loss(rows.logits(workload.family, model), workload.settings) for rows in groups)


def dense_ring_passes(workload: Workload, model: nn.Module, episodes: Sequence[Episode]) -> Losses:
    """Each rank holds one contiguous part of every padded row."""
    ring, family = peers.whole_world("contiguous"), workload.family
    if not family.tokenizer.causal:
        raise UserError("the dense ring runs only causal models. Leave it out of --against.")

    def loss(batch: PaddedBatch) -> Tensor:
        ours = PaddedBatch(*(each.chunk(ring.ring_size, 1)[ring.ring_rank] for each in batch))
        encoder, decoder = batch.encoder_mask, batch.decoder_parts > 0
        kinds = (encoder, encoder, False), (decoder, decoder, True), (decoder, encoder, False)
        attention = Attention(*(_dense_ring(ring, *kind) for kind in kinds))
        return ours.summed_loss(ours.logits(family, model, attention), workload.settings)

    return partial(map, loss, list(_row_groups(pad_episodes(episodes, family.tokenizer, ring.ring_size), workload)))


def _dense_ring(ring: Topology, queries: Tensor, keys: Tensor, causal: bool) -> Attend:
    """`queries` and `keys` are the whole batch's padding masks. Their chunks serve every layer."""
    rows = peers.own_places(queries.shape[1], ring).to(keys.device)
    hidden = ~keys[:, None, None].expand(-1, 1, len(rows), -1)
    if causal:
        hidden = hidden | (rows[:, None] < torch.arange(keys.shape[1], device=keys.device))
    masks = [hidden.chunk(ring.ring_size, 3)[source].contiguous() for source in peers.hop_sources(ring)]
    has_keys = keys.any(1)[:, None, None, None]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (heads_first(x, len(keys)).contiguous() for x in (q, k, v))
        return tokens_first(peers.TorchRing.apply(q, k, v, peers.EXPLICIT, masks, ring.group) * has_keys)

    return attend


def _row_groups(batch: PaddedBatch, workload: Workload) -> Iterator[PaddedBatch]:
    """A few rows at a time, still padded to the whole batch's longest. That bounds the memory and adds no work."""
    room = GPU_GROUP_TOKENS if workload.world.device.type == "cuda" else GROUP_TOKENS
    rows = max(1, room // (batch.encoder.shape[1] + batch.decoder.shape[1]))
    for parts in zip(*(each.split(rows) for each in batch), strict=True):
        yield PaddedBatch(*parts).to(workload.world.device)
