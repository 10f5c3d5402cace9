"""From a micro-batch of episodes to one rank's tokens and attention plans. Nothing here communicates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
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
Attend = Callable[..., Tensor]  # Of q, k and v, with the keywords `scale`, `window` and `bias`.
CancelCheck = Callable[[], None]
"""Called between small pieces of work. It raises when the work must be given up."""

NO_TARGET = -100


class EpisodeTokens(NamedTuple):
    """The tokens of one episode, or of several end to end."""

    encoder: Stream
    decoder: Stream
    targets: NDArray[np.int32]
    """For each decoder token, the symbol to predict, or NO_TARGET."""


class Masks(NamedTuple):
    """What a model's self-attention needs planned."""

    causal: bool = True
    """Whether a decoder token attends only to those before it."""
    window: int | None = None
    """The tokens that some of the decoder's layers see, where they do not see all."""
    bias_reach: int | None = None
    """The distance from which a relative position bias is constant."""


class EpisodeTokenizer(Protocol):
    """All that batching needs of a model family. A model without an encoder leaves that stream empty."""

    masks: Masks

    def context_that_fits(self, episode: Episode) -> int:
        """How many of the context pairs the model has room for. It is -1 if the query and its answer are too long."""

    def answer_length(self, episode: Episode) -> int:
        """The decoder's last tokens, whose targets are the answer."""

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
    in_answer: Tensor
    """For each decoder token, whether a mistake there makes the answer wrong."""
    target_rows: Tensor
    """The decoder tokens that have a target."""
    plans: tuple[Plan, ...]
    """Those of `Attention`, and then that of the decoder's window if it has one."""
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
        return _attention(self.plans, self.topology.group, never_cancel)


@dataclass(frozen=True)
class MicroBatch:
    lengths: Lengths
    """Of all its episodes, over the whole job."""
    sources: Sequence[str]
    passes: list[Batch]
    dropped_pairs: int = 0
    task_rows: Sequence[int] = ()
    """Under --sparse-task-updates, the tasks for which the tokens' task rows 0, 1 and so on stand."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "MicroBatch":
        return replace(self, passes=[batch.map(function) for batch in self.passes])

    def pin_memory(self) -> "MicroBatch":
        """DataLoader calls this."""
        return self.map(Tensor.pin_memory)


def fitted(episode: Episode, tokenizer: EpisodeTokenizer) -> Episode | None:
    """Without the context pairs that the model has no room for. None if it is still too long."""
    if (pairs := tokenizer.context_that_fits(episode)) == len(episode.context):
        return episode
    context, slots, dropped = episode.context[:pairs], episode.slots[:pairs], len(episode.context) - pairs
    return None if pairs < 0 else episode._replace(context=context, slots=slots, dropped=dropped)


def micro_batch(
    episodes: Sequence[Episode], tokenizer: EpisodeTokenizer, topology: Topology, token_budget: int | None = None
) -> MicroBatch:
    lengths = [tokenizer.lengths(episode) for episode in episodes]
    shares = share_out(lengths, topology, token_budget)[topology.ring :: topology.rings]
    passes = [_pack(episodes, lengths, places, tokenizer, topology) for places in shares]
    return MicroBatch(lengths, [episode.source for episode in episodes], passes, sum(each.dropped for each in episodes))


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
    answer_starts = written.cumsum() - np.array([tokenizer.answer_length(episodes[place]) for place in order], np.int64)
    in_answer = np.arange(len(owners)) >= answer_starts.repeat(written)
    if topology.ring_size == 1:
        tokens = tokenizer.packed([episodes[place] for place in order])
    else:  # Tokenising all of the ring's episodes on every rank would starve a GPU.
        encoder_rows, decoder_rows = encoder.indices(rank).numpy(), decoder.indices(rank).numpy()
        held = np.isin(order, np.concatenate([order.repeat(read)[encoder_rows], owners[decoder_rows]]))
        whole, owners = tokenizer.packed([episodes[place] for place in order[held]]), owners[decoder_rows]
        in_answer = in_answer[decoder_rows]
        encoder_rows = (held.repeat(read).cumsum() - 1)[encoder_rows]
        decoder_rows = (held.repeat(written).cumsum() - 1)[decoder_rows]
        tokens = EpisodeTokens(whole.encoder[encoder_rows], whole.decoder[decoder_rows], whole.targets[decoder_rows])
    masks = tokenizer.masks
    parts = decoder if masks.causal else decoder._split([tokenizer.decoder_sequences(episodes[n]) for n in order])
    return Batch(
        encoder=torch.from_numpy(tokens.encoder),
        decoder=torch.from_numpy(tokens.decoder),
        targets=torch.from_numpy(tokens.targets.astype(np.int64)),
        owners=torch.from_numpy(owners),
        in_answer=torch.from_numpy(in_answer),
        target_rows=torch.from_numpy(np.flatnonzero(tokens.targets != NO_TARGET)),
        plans=_plans(encoder, parts, decoder, masks, rank),
        topology=topology,
    )


def _plans(encoder: Layout, parts: Layout, readers: Layout, masks: Masks, rank: int) -> tuple[Plan, ...]:
    """`parts` and `readers` are the decoder's stream, by the sequences that it attends within and reads across."""
    plan = partial(plan_attention, rank=rank)
    return (
        plan(encoder, encoder, causal=False, bias_reach=masks.bias_reach),
        plan(parts, parts, causal=masks.causal, bias_reach=masks.bias_reach),
        plan(readers, encoder, causal=False),
        *([plan(parts, parts, causal=True, window=(masks.window - 1, 0))] if masks.window else []),
    )


def _attention(plans: Sequence[Plan], group: dist.ProcessGroup | None, check_cancel: CancelCheck) -> Attention:
    def attend(plan: Plan, q: Tensor, k: Tensor, v: Tensor, window: int | None = None, **options: Any) -> Tensor:
        check_cancel()
        return planned_attention(q, k, v, plans[-1] if window else plan, group, **options)

    return Attention(*(partial(attend, plan) for plan in plans[:3]))


def never_cancel() -> None:
    """The `CancelCheck` of work that nothing stops."""


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy that the host does not wait for."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def local_attention(
    encoder: Sequence[int], decoder: Sequence[Sequence[int]], masks: Masks, check_cancel: CancelCheck
) -> Attention:
    """Attention on one rank, for encoder sequences of these lengths and the decoder sequences that read each."""
    parts, readers = [length for group in decoder for length in group], [sum(group) for group in decoder]
    encoder_layout, *others = (Layout(lengths, 1, "contiguous") for lengths in (encoder, parts, readers))
    return _attention(_plans(encoder_layout, others[0], others[1], masks, rank=0), None, check_cancel)
