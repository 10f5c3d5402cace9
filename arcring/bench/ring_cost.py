"""Count a batch's traffic and imbalance from its plans, without running anything."""

from typing import NamedTuple

import numpy as np

from arcring.attention.balance import TOKEN_WORK
from arcring.attention.layout import Layout
from arcring.attention.plan import plan_attention


class RingCost(NamedTuple):
    """Of the forward pass of one encoder layer and one decoder layer. Work is counted in query-key pairs."""

    tokens_sent: int  # Over all ranks. Each is one key and one value.
    busiest_work: float  # The busiest rank's, summed over the points where ranks wait for each other.
    mean_work: float

    @property
    def imbalance(self) -> float:
        return self.busiest_work / self.mean_work if self.mean_work else 1.0


def ring_cost(encoder: Layout, decoder: Layout, token_work: float = TOKEN_WORK) -> RingCost:
    """Count encoder self-attention, causal attention, cross-attention, and `token_work` for each token of each stream.

    Ranks are taken to wait after each of these five, and after every stage of an attention but the local one: the
    first sends are posted before any work, so they never wait for it.
    """
    sent = 0
    phases = []  # Each is the work of every rank between two waits.
    for queries, keys, causal in (encoder, encoder, False), (decoder, decoder, True), (decoder, encoder, False):
        plans = [plan_attention(queries, keys, causal=causal, rank=rank) for rank in range(keys.ring_size)]
        sent += sum(sum(stage.receives.values()) for plan in plans for stage in plan.stages)
        work = np.array([[sum(block.work for block in stage.blocks) for stage in plan.stages] for plan in plans])
        phases += [work[:, :2].sum(1), *work[:, 2:].T]
    for layout in encoder, decoder:
        phases.append(np.array([token_work * len(layout.indices(rank)) for rank in range(layout.ring_size)]))
    return RingCost(sent, float(np.max(phases, 1).sum()), float(np.mean(phases, 1).sum()))
