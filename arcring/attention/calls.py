"""Pack a plan's blocks into as few kernel calls as suit the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from arcring.attention.blocks import Block
from arcring.attention.kernels import kernel_for
from arcring.attention.rows import Rows
from arcring.attention.segments import Gradients, Segments


class Call:
    """One kernel call, on blocks of one kind that share no query."""

    def __init__(self, blocks: Sequence[Block], device: torch.device, *, merges: bool) -> None:
        self.queries = Rows([block.queries for block in blocks], device)
        self.keys = Rows([block.keys for block in blocks], device)
        self.segments = Segments(blocks, device)
        self.merges = merges  # Whether an earlier call had some of these queries.

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return kernel_for(q).forward(self.queries.take(q), self.keys.take(k), self.keys.take(v), self.segments)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        dout, q, out, lse = map(self.queries.take, (dout, q, out, lse))
        return kernel_for(q).backward(dout, q, self.keys.take(k), self.keys.take(v), out, lse, self.segments)


def pack_calls(stages: list[list[Block]], query_count: int, device: torch.device, *, varlen: bool) -> list[list[Call]]:
    """The calls of each stage. Within a stage, blocks of one kind share no query."""
    answered = np.zeros(query_count, dtype=bool)
    calls: list[list[Call]] = []
    for blocks in stages:
        calls.append([])
        for group in _by_kind(blocks) if varlen else [[block] for block in blocks]:
            calls[-1].append(Call(group, device, merges=any(answered[slice(*block.queries)].any() for block in group)))
            for block in group:
                answered[slice(*block.queries)] = True
    return calls


def _by_kind(blocks: list[Block]) -> list[list[Block]]:
    return [group for causal in (True, False) if (group := [block for block in blocks if block.causal == causal])]
