"""From a micro-batch of episodes to one rank's tokens and attention plans. Nothing here communicates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from arcring.attention import Layout, plan_layouts
from arcring.attention.balance import episode_cost, spread
from arcring.attention.plan import Plan, plan_attention
from arcring.attention.ring import planned_attention
from arcring.data.episodes import Episode
from arcring.data.tokenizer import Tokenizer
from arcring.runtime.topology import Topology

Lengths = Sequence[tuple[int, int]]  # Each episode's encoder and decoder tokens.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Attention(NamedTuple):
    """The three kinds of attention for one batch. They alone know where an episode starts and ends."""

    encoder: Attend
    decoder: Attend
    cross: Attend


@dataclass(frozen=True)
class Batch:
    """This rank's tokens for one forward pass."""

    encoder: Tensor
    decoder: Tensor
    targets: Tensor
    owners: Tensor
    """For each decoder token, its episode's place in the micro-batch."""
    target_rows: Tensor
    """The decoder tokens that have a target."""
    plans: tuple[Plan, ...]
    topology: Topology

    def to(self, device: torch.device) -> "Batch":
        plans = tuple(plan.to(device) for plan in self.plans)
        if device.type == "cpu":
            return replace(self, plans=plans)
        tensors = (self.encoder, self.decoder, self.targets, self.owners)
        encoder, decoder, targets, owners = (each.pin_memory().to(device, non_blocking=True) for each in tensors)
        return replace(self, encoder=encoder, decoder=decoder, targets=targets, owners=owners, plans=plans)

    def attention(self) -> Attention:
        return Attention(*(partial(planned_attention, plan=plan, group=self.topology.group) for plan in self.plans))


@dataclass(frozen=True)
class MicroBatch:
    lengths: Lengths
    """Of all its episodes, over the whole job."""
    passes: list[Batch]


def micro_batch(
    episodes: Sequence[Episode], tokenizer: Tokenizer, topology: Topology, token_budget: int | None = None
) -> MicroBatch:
    lengths = [episode.lengths(tokenizer.model) for episode in episodes]
    shares = share_out(lengths, topology, token_budget)[topology.ring :: topology.rings]
    return MicroBatch(lengths, [_pack(episodes, places, tokenizer, topology) for places in shares])


def local_batch(episodes: Sequence[Episode], tokenizer: Tokenizer, device: torch.device) -> Batch:
    """All of `episodes` on one device."""
    return _pack(episodes, range(len(episodes)), tokenizer, Topology()).to(device)


def share_out(lengths: Lengths, topology: Topology, token_budget: int | None = None) -> list[list[int]]:
    """The episodes of each ring in each pass. Every ring makes as many passes, since each is an FSDP collective."""
    costs = [episode_cost(*pair) for pair in lengths]
    if token_budget is None:
        return spread(costs, topology.rings)
    room = token_budget * topology.ring_size
    passes = max(1, -(-sum(min(sum(pair), room) for pair in lengths) // (room * topology.rings)))
    while True:
        shares = spread(costs, passes * topology.rings)
        if all(len(places) <= 1 or sum(sum(lengths[place]) for place in places) <= room for places in shares):
            return shares
        passes += 1


def _pack(episodes: Sequence[Episode], places: Sequence[int], tokenizer: Tokenizer, topology: Topology) -> Batch:
    lengths = {place: episodes[place].lengths(tokenizer.model) for place in places}
    places = sorted(places, key=lengths.__getitem__)
    encoder, decoder = plan_layouts(
        [lengths[place][0] for place in places],
        [lengths[place][1] for place in places],
        topology.ring_size,
        topology.layout,
    )
    rank = topology.ring_rank
    nothing = np.zeros((0, len(tokenizer.offsets)), np.int32)
    parts = [(nothing, nothing, np.zeros(0, np.int64), np.zeros(0, np.int64))]
    for place, read, written in zip(places, _held(encoder, rank), _held(decoder, rank), strict=True):
        if len(read) or len(written):  # Tokenising all of the ring's episodes on every rank would starve a GPU.
            tokens = tokenizer(episodes[place])
            owners = np.full(len(written), place, np.int64)
            parts.append((tokens.encoder[read], tokens.decoder[written], tokens.targets[written], owners))
    encoder_part, decoder_part, targets, owners_part = (
        torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True)
    )
    plans = (
        plan_attention(encoder, encoder, causal=False, rank=rank),
        plan_attention(decoder, decoder, causal=True, rank=rank),
        plan_attention(decoder, encoder, causal=False, rank=rank),
    )
    return Batch(encoder_part, decoder_part, targets, owners_part, (targets >= 0).nonzero()[:, 0], plans, topology)


def _held(layout: Layout, rank: int) -> list[np.ndarray]:
    """For each sequence, the positions in it that the rank holds."""
    indices, edges = layout.indices(rank).numpy(), np.cumsum([0, *layout.lengths])
    cuts = indices.searchsorted(edges)
    return [indices[cuts[n] : cuts[n + 1]] - edges[n] for n in range(len(layout.lengths))]
