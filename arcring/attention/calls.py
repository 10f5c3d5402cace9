"""Pack a plan's blocks into the kernel calls that suit the device."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from arcring.attention.blocks import MaskBlock
from arcring.attention.kernels import Gradients, Segments, kernel_for
from arcring.attention.padded import PaddedCall
from arcring.attention.rows import Rows, Span

# These apply to the CPU only.
SMALL_WIDTH = 256  # A block that holds all its queries' keys is padded if they see at most this many on average...
SMALL_WORK = 1 << 16  # ...and it has at most this many pairs.
SMALL_PARTIAL_WORK = 1 << 14  # The same for a block that is merged with others.
COLUMN_WIDTH = 256  # The fused kernel computes up to 511 future keys for each query, unless it is given fewer keys.
BACKWARD_WIDTH = 320  # Given more keys at once, the fused kernel's backward has tiles that outgrow a core's cache.
HALVE_ABOVE = 2048  # Above this, merging all the columns costs more than they save.


class KernelCall:
    """One kernel call, on blocks of one kind that share no query."""

    def __init__(self, blocks: Sequence[MaskBlock], device: torch.device, *, merges: bool) -> None:
        self.queries = Rows([block.queries for block in blocks], device, blocks[0].mirrored)
        self.keys = Rows([block.keys for block in blocks], device, blocks[0].mirrored)
        self.segments = Segments(blocks, device)
        self.blocks = blocks
        self.merges = merges  # Whether an earlier call covered some of these queries, so that results are merged.

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, kept: list[Tensor] | None
    ) -> tuple[Tensor, Tensor | None]:
        return kernel_for(q).forward(self.queries.take(q), self.keys.take(k), self.keys.take(v), self.segments, scale)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        kept: Sequence[Tensor],
    ) -> Gradients:
        dout, q, out, lse = map(self.queries.take, (dout, q, out, lse))
        return kernel_for(q).backward(dout, q, self.keys.take(k), self.keys.take(v), out, lse, self.segments, scale)


Call = KernelCall | PaddedCall
AnyCall = TypeVar("AnyCall")


def varlen_calls(stages: list[list[MaskBlock]], query_count: int, device: torch.device) -> list[list[Call]]:
    """For each stage, one call for each kind of block."""
    covered = np.zeros(query_count, dtype=bool)
    return [
        [KernelCall(group, device, merges=_mark_queries(covered, group)) for group in _by_kind(blocks)]
        for blocks in stages
    ]


def cpu_calls(stages: list[list[MaskBlock]], query_count: int, device: torch.device) -> list[list[Call]]:
    """For each stage, padded calls for its small blocks and one fused call for each large block."""
    complete, others = _split_complete(stages, query_count)
    calls: list[list[Call]] = [[] for _ in stages]
    if complete:
        calls[0].append(PaddedCall(complete, device, merges=False, complete=True))
    covered = np.zeros(query_count, dtype=bool)
    for stage_calls, blocks in zip(calls, [others, *stages[1:]], strict=True):
        small = [block for block in blocks if block.work <= SMALL_PARTIAL_WORK]
        large = [piece for block in blocks if block.work > SMALL_PARTIAL_WORK for piece in _cut(block)]
        for group in _by_kind(small):
            stage_calls.append(PaddedCall(group, device, merges=_mark_queries(covered, group), complete=False))
        stage_calls += [KernelCall([block], device, merges=_mark_queries(covered, [block])) for block in large]
    return calls


def backward_calls(calls: Sequence[AnyCall], device: torch.device) -> list[AnyCall | KernelCall]:
    """The same work for backward, which merges nothing. So on the CPU a wide block can be cut into columns."""
    cut: list[AnyCall | KernelCall] = []
    for call in calls:
        if (
            device.type != "cpu"
            or not isinstance(call, KernelCall)
            or len(call.blocks) > 1
            or (block := call.blocks[0]).causal
            or block.width <= BACKWARD_WIDTH
        ):
            cut.append(call)
            continue
        for keys in _columns(block.width, BACKWARD_WIDTH):
            cut.append(KernelCall([block.part((0, block.height), keys, False)], device, merges=False))
    return cut


def _split_complete(stages: list[list[MaskBlock]], query_count: int) -> tuple[list[MaskBlock], list[MaskBlock]]:
    """Small local blocks of one kind whose queries have no other block, and the remaining local blocks."""
    uses = np.zeros(query_count, dtype=np.int64)
    for blocks in stages:
        for block in blocks:
            uses[slice(*block.queries)] += 1
    shared = np.concatenate(([0], (uses > 1).cumsum()))
    complete: list[MaskBlock] = []
    others = []
    for block in stages[0]:
        small = block.work <= min(SMALL_WORK, SMALL_WIDTH * block.height)
        alone = shared[block.queries[0]] == shared[block.queries[1]]
        if small and alone and (not complete or complete[0].kind == block.kind):
            complete.append(block)
        else:
            others.append(block)
    return complete, others


def _cut(block: MaskBlock) -> Iterator[MaskBlock]:
    """Halve a long causal block, and cut a shorter one into columns. The CPU's kernels put the diagonal at top left."""
    size = block.width
    if not block.causal:
        yield block
    elif size > HALVE_ABOVE:
        first, second = (0, size // 2), (size // 2, size)
        yield from _cut(block.part(first, first, True))
        yield block.part(second, first, False)
        yield from _cut(block.part(second, second, True))
    else:
        for start, stop in _columns(size, COLUMN_WIDTH):
            yield block.part((start, size), (start, stop), True)


def _columns(keys: int, widest: int) -> list[Span]:
    """Of about one width, which is a multiple of 16."""
    width = 16 * math.ceil(keys / (16 * math.ceil(keys / widest)))
    return [(start, min(start + width, keys)) for start in range(0, keys, width)]


def _mark_queries(covered: np.ndarray, blocks: Sequence[MaskBlock]) -> bool:
    """Mark the blocks' queries as covered, and tell whether any already was."""
    overlap = any(covered[slice(*block.queries)].any() for block in blocks)
    for block in blocks:
        covered[slice(*block.queries)] = True
    return overlap


def _by_kind(blocks: list[MaskBlock]) -> list[list[MaskBlock]]:
    """Within a stage, blocks of one kind share no query."""
    kinds = sorted({block.kind for block in blocks}, reverse=True)
    return [[block for block in blocks if block.kind == kind] for kind in kinds]
