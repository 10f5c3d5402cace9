"""From a micro-batch of episodes to one rank's tokens and attention plans. Nothing here communicates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arcring.attention import Layout, plan_layouts
from arcring.attention.balance import episode_cost, spread
from arcring.attention.plan import Plan, plan_attention
from arcring.attention.ring import planned_attention
from arcring.data.episodes import Episode
from arcring.runtime.world import Topology

Lengths = Sequence[tuple[int, int]]  # Each episode's encoder and decoder tokens.
Stream = NDArray[np.integer]  # A row for each token.
Attend = Callable[..., Tensor]  # Of q, k and v.
CancelCheck = Callable[[], None]
"""Called between small pieces of work. It raises when the work must be given up."""

NO_TARGET = -100


class EpisodeTokens(NamedTuple):
    """The tokens of one episode, or of several end to end."""

    encoder: Stream
    decoder: Stream
    targets: NDArray[np.int32]
    """For each decoder token, the symbol to predict, or NO_TARGET."""


class EpisodeTokenizer(Protocol):
    """All that batching needs of a model family. A model without an encoder leaves that stream empty."""

    causal: bool
    """Whether a decoder token attends only to those before it."""

    def lengths(self, episode: Episode) -> tuple[int, int]:
        """Tokens in the encoder and in the decoder."""

    def decoder_sequences(self, episode: Episode) -> tuple[int, ...]:
        """The lengths of the parts of the decoder's stream, each of which attends only to itself and to the encoder."""

    def packed(self, episodes: Sequence[Episode]) -> EpisodeTokens: ...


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

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        tensors: dict[str, Any] = {
            name: function(each) for name, each in vars(self).items() if isinstance(each, Tensor)
        }
        return replace(self, **tensors)

    def to(self, device: torch.device) -> "Batch":
        """Ready for the model: on its device, and with int32 streams. The host does not wait for the copies."""
        batch = self.map(Tensor.pin_memory) if device.type == "cuda" else self
        batch = batch.map(lambda tensor: tensor.to(device, non_blocking=True))
        plans = tuple(plan.to(device) for plan in self.plans)
        return replace(batch, encoder=batch.encoder.int(), decoder=batch.decoder.int(), plans=plans)

    def attention(self) -> Attention:
        return Attention(*(partial(planned_attention, plan=plan, group=self.topology.group) for plan in self.plans))


@dataclass(frozen=True)
class MicroBatch:
    lengths: Lengths
    """Of all its episodes, over the whole job."""
    sources: Sequence[str]
    passes: list[Batch]
    task_rows: Sequence[int] = ()
    """Under --sparse-task-updates, the tasks for which the tokens' task rows 0, 1 and so on stand."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "MicroBatch":
        return replace(self, passes=[batch.map(function) for batch in self.passes])

    def pin_memory(self) -> "MicroBatch":
        """DataLoader calls this."""
        return self.map(Tensor.pin_memory)


def micro_batch(
    episodes: Sequence[Episode], tokenizer: EpisodeTokenizer, topology: Topology, token_budget: int | None = None
) -> MicroBatch:
    lengths = [tokenizer.lengths(episode) for episode in episodes]
    shares = share_out(lengths, topology, token_budget)[topology.ring :: topology.rings]
    passes = [_pack(episodes, lengths, places, tokenizer, topology) for places in shares]
    return MicroBatch(lengths, [episode.source for episode in episodes], passes)


def local_batch(episodes: Sequence[Episode], tokenizer: EpisodeTokenizer, device: torch.device) -> Batch:
    """All of `episodes` on one device."""
    return micro_batch(episodes, tokenizer, Topology()).passes[0].to(device)


def share_out(lengths: Lengths, topology: Topology, token_budget: int | None = None) -> list[list[int]]:
    """The episodes of each ring in each pass. Every ring makes as many passes, since each is an FSDP collective."""
    costs = [episode_cost(*pair, topology.token_work) for pair in lengths]
    if token_budget is None:
        return spread(costs, topology.rings)
    room = token_budget * topology.ring_size
    passes = max(1, -(-sum(min(sum(pair), room) for pair in lengths) // (room * topology.rings)))
    while True:
        shares = spread(costs, passes * topology.rings)
        if all(len(places) <= 1 or sum(sum(lengths[place]) for place in places) <= room for places in shares):
            return shares
        passes += 1


def lay_out(lengths: Lengths, topology: Topology) -> tuple[Layout, Layout]:
    """Which rank of a ring holds each encoder token and each decoder token of these episodes."""
    read, written = ([pair[stream] for pair in lengths] for stream in (0, 1))
    return plan_layouts(read, written, topology.ring_size, topology.layout, token_work=topology.token_work)


def _pack(
    episodes: Sequence[Episode],
    lengths: Lengths,
    places: Sequence[int],
    tokenizer: EpisodeTokenizer,
    topology: Topology,
) -> Batch:
    """This rank's part of its ring's episodes, which are those at `places`."""
    order = np.array(sorted(places, key=lengths.__getitem__), np.int64)
    read, written = np.array([lengths[place] for place in order], np.int64).reshape(-1, 2).T
    encoder, decoder = lay_out([lengths[place] for place in order], topology)
    rank, owners = topology.ring_rank, order.repeat(written)
    if topology.ring_size == 1:
        tokens = tokenizer.packed([episodes[place] for place in order])
    else:  # Tokenising all of the ring's episodes on every rank would starve a GPU.
        encoder_rows, decoder_rows = encoder.indices(rank).numpy(), decoder.indices(rank).numpy()
        held = np.isin(order, np.concatenate([order.repeat(read)[encoder_rows], owners[decoder_rows]]))
        whole, owners = tokenizer.packed([episodes[place] for place in order[held]]), owners[decoder_rows]
        encoder_rows = (held.repeat(read).cumsum() - 1)[encoder_rows]
        decoder_rows = (held.repeat(written).cumsum() - 1)[decoder_rows]
        tokens = EpisodeTokens(whole.encoder[encoder_rows], whole.decoder[decoder_rows], whole.targets[decoder_rows])
    parts = decoder if tokenizer.causal else decoder._split([tokenizer.decoder_sequences(episodes[n]) for n in order])
    plans = (
        plan_attention(encoder, encoder, causal=False, rank=rank),
        plan_attention(parts, parts, causal=tokenizer.causal, rank=rank),
        plan_attention(decoder, encoder, causal=False, rank=rank),
    )
    return Batch(
        encoder=torch.from_numpy(tokens.encoder),
        decoder=torch.from_numpy(tokens.decoder),
        targets=torch.from_numpy(tokens.targets.astype(np.int64)),
        owners=torch.from_numpy(owners),
        target_rows=torch.from_numpy(np.flatnonzero(tokens.targets != NO_TARGET)),
        plans=plans,
        topology=topology,
    )


def never_cancel() -> None:
    """The `CancelCheck` of work that nothing stops."""


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy that the host does not wait for."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def local_attention(
    encoder: Sequence[int], decoder: Sequence[Sequence[int]], causal: bool, check_cancel: CancelCheck
) -> Attention:
    """Attention on one rank, for encoder sequences of these lengths and the decoder sequences that read each."""

    def between(queries: Sequence[int], keys: Sequence[int], causal: bool = False) -> Attend:
        layouts = (Layout(lengths, ring_size=1, kind="contiguous") for lengths in (queries, keys))
        plan = plan_attention(*layouts, causal=causal, rank=0)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            check_cancel()
            return planned_attention(q, k, v, plan, None)

        return attend

    parts, readers = [length for group in decoder for length in group], [sum(group) for group in decoder]
    return Attention(between(encoder, encoder), between(parts, parts, causal), between(readers, encoder))
