"""What one rank sends, receives and computes in one attention. Planning is pure and needs no communication.

At hop h a rank receives, straight from the rank h places behind it, the keys and values that its own queries see.
Hops that are small enough travel together as one stage. Stage 0 is the rank's own keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from arcring.attention.bias import BiasCall, BiasPlan
from arcring.attention.blocks import Band, MaskBlock, Window, find_blocks, visible_keys
from arcring.attention.calls import Call, backward_calls, cpu_calls, varlen_calls
from arcring.attention.layout import Layout
from arcring.attention.rows import Holding, Rows, Span, count_before, first_rows, total

# With balanced keys, a rank may receive this many in one stage, or as many as the fullest rank holds if that is more.
STAGE_TOKENS = 16384


class Stage(NamedTuple):
    """One batch of sends and receives, and the blocks to compute on what it brings."""

    sends: dict[int, list[Span]]  # By rank: the rows of this rank's keys that go there.
    receives: dict[int, int]  # By rank: how many rows come from there. They share one buffer, in this order.
    order: list[Span]  # The received rows, sorted by sequence and position. The blocks count rows in this order.
    blocks: list[MaskBlock]


class DeviceStage(NamedTuple):
    """A stage that is ready to run on a device."""

    sends: dict[int, Rows]
    receives: dict[int, int]
    order: Rows
    calls: list[Call | BiasCall]

    @property
    def exchanges(self) -> bool:
        return bool(self.sends or self.receives)


@dataclass(frozen=True, eq=False)
class Plan:
    """One rank's part in an attention.

    A stage that is empty for this rank keeps its place: backward interleaves the batches of neighbouring stages, and
    all ranks must post them in one order.
    """

    rank: int
    ring_size: int
    query_count: int
    key_count: int
    stages: list[Stage]
    keeps_keys: bool
    """Whether received keys and values are kept for backward, in place of being sent again. The same on all ranks."""
    bias: BiasPlan | None = None
    device: torch.device | None = None
    device_stages: list[DeviceStage] = field(default_factory=list)
    _by_device: dict[torch.device, "Plan"] = field(default_factory=dict, init=False, repr=False)

    def to(self, device: torch.device | str) -> "Plan":
        """This plan with its blocks packed into the device's kernel calls and its indices there. It is cached."""
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if device == self.device:
            return self
        if device not in self._by_device:
            self._by_device[device] = self.packed(device, varlen=device.type != "cpu")
        return self._by_device[device]

    def packed(self, device: torch.device, *, varlen: bool) -> "Plan":
        calls: Sequence[Sequence[Call | BiasCall]]
        if self.bias is None:
            pack = varlen_calls if varlen else cpu_calls
            calls = pack([stage.blocks for stage in self.stages], self.query_count, device)
        else:
            calls = self.bias.calls(self.query_count, device, varlen=varlen)
        device_stages = [
            DeviceStage(
                {peer: Rows(spans, device) for peer, spans in stage.sends.items()},
                stage.receives,
                Rows(stage.order, device),
                list(calls[number]),
            )
            for number, stage in enumerate(self.stages)
        ]
        return replace(self, device=device, device_stages=device_stages)

    @cached_property
    def backward_stages(self) -> list[DeviceStage]:
        """The other stages in reverse, between two parts of the local one.

        The first part, with up to half of its work, runs while keys arrive again, and the second while gradients
        leave.
        """
        assert self.device is not None
        local, *others = (each._replace(calls=backward_calls(each.calls, self.device)) for each in self.device_stages)
        room = sum(block.work for block in self.stages[0].blocks) // 2 if others and not self.keeps_keys else 0
        first, last = local._replace(calls=[]), local._replace(calls=[])
        for call in local.calls:
            if (work := sum(block.work for block in call.blocks)) <= room:
                first.calls.append(call)
                room -= work
            else:
                last.calls.append(call)
        return [first, *reversed(others), last]


def plan_attention(
    queries: Layout,
    keys: Layout,
    *,
    causal: bool,
    rank: int,
    window: Window = (None, None),
    may_keep: bool = True,
    bias_reach: int | None = None,
) -> Plan:
    """Plan `rank`'s part in the attention of each sequence of `queries` to the same sequence of `keys`.

    With a `bias_reach`, it is self-attention with a position bias that is constant from that distance on.
    """
    check_layouts(queries, keys)
    if bias_reach is not None and (bias_reach < 1 or queries.lengths != keys.lengths):
        raise ValueError(
            "A position bias needs queries and keys of the same lengths and a reach of at least 1, but got "
            f"{queries}, {keys} and {bias_reach}. Plan cross-attention without bias_reach."
        )
    window = (window[0], 0) if causal else window
    bands = [Band.of(*lengths, window) for lengths in zip(queries.lengths, keys.lengths, strict=True)]
    own_queries, own_keys = queries._holding(rank), keys._holding(rank)
    stages = [Stage({}, {}, [], find_blocks(own_queries, own_keys, bands))]
    stage_keys = [own_keys]
    for hops in _group_hops(queries, keys):
        stage, received_keys = _plan_stage(queries, keys, bands, rank, hops)
        stages.append(stage)
        stage_keys.append(received_keys)
    bias = None if bias_reach is None else BiasPlan(bias_reach, window, keys.lengths, own_queries, stage_keys)
    keeps_keys = may_keep and keys.kind == "balanced" and len(stages) > 1 and _few_travel(queries, keys)
    return Plan(rank, queries.ring_size, _count(own_queries), _count(own_keys), stages, keeps_keys, bias)


def check_layouts(queries: Layout, keys: Layout) -> None:
    if queries.ring_size != keys.ring_size:
        raise ValueError(
            f"The queries are laid out for a ring of {queries.ring_size} and the keys for a ring of {keys.ring_size}. "
            "Give both layouts the same ring_size."
        )
    if len(queries.lengths) != len(keys.lengths):
        raise ValueError(
            f"There are {len(queries.lengths)} sequences of queries and {len(keys.lengths)} of keys. "
            "Sequence i attends to sequence i, so give a length of 0 to one that is absent."
        )


def _group_hops(queries: Layout, keys: Layout) -> list[list[int]]:
    """The hops of each stage, the same on every rank. A balanced layout's hops differ in size, so they are merged."""
    size = keys.ring_size
    if size == 1 or keys.kind != "balanced":
        return [[hop] for hop in range(1, size)]
    held = _token_counts(keys)
    traffic = (_token_counts(queries) > 0).astype(np.int64) @ held.T  # (receiver, sender); less under a mask
    budget, ranks = max(STAGE_TOKENS, held.sum(1).max()), np.arange(size)
    groups: list[list[int]] = []
    received = np.zeros(size, dtype=np.int64)
    for hop in range(1, size):
        arriving = traffic[ranks, ranks - hop]
        if not arriving.any():
            continue
        received += arriving
        if not groups or received.max() > budget:
            groups.append([])
            received = arriving
        groups[-1].append(hop)
    return groups


def _few_travel(queries: Layout, keys: Layout) -> bool:
    """Whether no rank receives more keys than the fullest holds, so that keeping them at most doubles its keys."""
    held = _token_counts(keys)
    received = ((_token_counts(queries) > 0) * (held.sum(0) - held)).sum(1)
    return bool(received.max() <= held.sum(1).max())


def _plan_stage(queries: Layout, keys: Layout, bands: list[Band], rank: int, hops: list[int]) -> tuple[Stage, Holding]:
    """The stage, and the keys that it brings."""
    own_queries, own_keys = queries._holding(rank), keys._holding(rank)
    sends, receives = {}, {}
    arrivals = []  # (sequence, span of positions, row in the receive buffer)
    row = 0
    for hop in hops:
        ahead, behind = (rank + hop) % keys.ring_size, (rank - hop) % keys.ring_size
        if outgoing := visible_keys(queries._holding(ahead), own_keys, bands):
            sends[ahead] = _rows_of(outgoing, own_keys)
        if incoming := visible_keys(own_queries, keys._holding(behind), bands):
            receives[behind] = _count(incoming)
        for sequence, spans in incoming.items():
            for span in spans:
                arrivals.append((sequence, span, row))
                row += span[1] - span[0]
    received_keys: Holding = {}
    order = []
    for sequence, span, row in sorted(arrivals):
        received_keys.setdefault(sequence, []).append(span)
        order.append((row, row + span[1] - span[0]))
    return Stage(sends, receives, order, find_blocks(own_queries, received_keys, bands)), received_keys


def _rows_of(wanted: Holding, held: Holding) -> list[Span]:
    """Where some of the held tokens are in their tensor."""
    first = first_rows(held)
    return [
        (row := first[sequence] + count_before(held[sequence], start), row + stop - start)
        for sequence, spans in wanted.items()
        for start, stop in spans
    ]


def _count(holding: Holding) -> int:
    return sum(map(total, holding.values()))


def _token_counts(layout: Layout) -> np.ndarray:
    counts = np.zeros((layout.ring_size, len(layout.lengths)), dtype=np.int64)
    for rank in range(layout.ring_size):
        for sequence, spans in layout._holding(rank).items():
            counts[rank, sequence] = total(spans)
    return counts
