"""Decoding in fixed shapes. A step's kernels are so small that launching them one by one takes longer than they do.

So on a GPU every step is padded to one of a few buckets, and each bucket's step is a CUDA graph.
"""

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Step = Callable[..., Tensor]

ALIGNMENT = 16  # CUDA's attention kernel copies a mask whose rows are not aligned.
ROW_COST = 64  # A row's matrix products take about as long as reading this many cached tokens.

# Each bucket's share of a batch's tokens, and its encoder and decoder lengths as shares of the longest expected ones.
# A search found these to pad least on the grid sizes of ARC's training sets.
BUCKETS = (
    (1, 5 / 8, 1),
    (1, 5 / 8, 3 / 4),
    (1, 3 / 8, 3 / 8),
    (1, 3 / 16, 3 / 8),
    (1, 1 / 8, 1 / 8),
    (3 / 4, 1, 3 / 8),
    (3 / 4, 1 / 2, 3 / 8),
    (1 / 2, 3 / 4, 3 / 4),
    (1 / 2, 3 / 8, 1 / 4),
    (3 / 8, 1, 1),
    (1 / 16, 1, 1),
)


class Shape(NamedTuple):
    """The size of a cache: its rows, and the encoder and decoder tokens in each."""

    rows: int
    encoder: int
    decoder: int

    def holds(self, other: "Shape") -> bool:
        return self.rows >= other.rows and self.encoder >= other.encoder and self.decoder >= other.decoder


class Buckets(NamedTuple):
    """They are fixed before any work is shared out, so an episode is padded, and so rounded, alike on every rank."""

    tokens: int
    """The most that a cache holds."""
    shapes: Sequence[Shape] = ()
    """Cheapest first. What none of them holds is decoded without padding."""

    @classmethod
    def for_lengths(cls, tokens: int, expected: Sequence[tuple[int, int]], longest_decoder: int) -> Self:
        """Buckets for episodes with these `expected` encoder and decoder lengths, and one for the largest answer."""
        encoder, decoder = zip(*expected, strict=True)
        ratio = sum(encoder) / sum(decoder)
        longest = max(max(decoder), max(encoder) / ratio if ratio else 0)
        shapes = set()
        for share, encoder_share, decoder_share in (*BUCKETS, (1, 2, math.inf)):
            read = aligned(min(encoder_share * longest * ratio, max(encoder)))
            written = aligned(min(decoder_share * longest, longest_decoder))
            if rows := min(int(share * tokens) // (read + written), len(expected)):
                shapes.add(Shape(rows, read, written))
        return cls(tokens, sorted(shapes, key=lambda shape: (cost(shape), shape)))

    def smallest(self, needed: Shape) -> Shape | None:
        return next((shape for shape in self.shapes if shape.holds(needed)), None)

    def capacity(self, encoder: int, decoder: int) -> int:
        """How many rows of these lengths a batch can have."""
        rows = (shape.rows for shape in self.shapes if shape.encoder >= encoder and shape.decoder >= decoder)
        return max(rows, default=0) or max(1, self.tokens // (encoder + decoder))

    def groups(self, cells: Sequence[int], encoder: int, start: int) -> Iterator[list[int]]:
        """Split a batch whose answers have so many cells, after `start` decoder tokens, into rows that fit a cache."""
        rest = sorted(range(len(cells)), key=lambda row: -cells[row])
        while rest:
            count = self.capacity(encoder, start + cells[rest[0]])
            yield rest[:count]
            rest = rest[count:]


def graph_width(bucket: Shape) -> int:
    """The tokens of each row in a step. Up to about 512 in all take a GPU no longer than one does."""
    return min(max(512 // bucket.rows, 8), 32)


def cost(shape: Shape) -> int:
    """The work of one step, in cached tokens."""
    return shape.rows * (shape.encoder + shape.decoder + ROW_COST)


def aligned(length: float) -> int:
    return math.ceil(max(length, 1) / ALIGNMENT) * ALIGNMENT


class StepGraphs:
    """One graph for each key, all in one memory pool. On a CPU, or once a capture has failed, steps are just called."""

    capture_failed = False
    """Then this process captures no more graphs and replays none: the failed one may have freed their workspace."""

    def __init__(self, device: torch.device, capture: bool = True) -> None:
        self.captures = 0
        self._device, self._capture = device, capture and device.type == "cuda"
        self._pool = torch.cuda.graph_pool_handle() if self._capture else None
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Sequence[Tensor], Tensor]] = {}

    def run(self, key: Hashable, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        """`step(*inputs)`, or the graph of the first step that had this `key`. The next run overwrites the result."""
        if StepGraphs.capture_failed or not self._capture:
            return step(*inputs)
        if key not in self._graphs:
            return self._run_and_capture(key, step, inputs)
        graph, captured_inputs, output = self._graphs[key]
        for captured, given in zip(captured_inputs, inputs, strict=True):
            captured.copy_(given)
        graph.replay()
        return output

    def _run_and_capture(self, key: Hashable, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
        caller = torch.cuda.current_stream(self._device)
        stream.wait_stream(caller)
        with torch.cuda.stream(stream):  # This also restores the caller's stream, which a failed capture does not.
            result = step(*inputs)  # Libraries set up a stream's workspace on first use, which must not be captured.
            caller.wait_stream(stream)
            try:
                # Other threads go on using the GPU: NCCL's watchdog, and perhaps a background save.
                with (
                    _spare_random_state(self._device),
                    torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"),
                ):
                    output = step(*inputs)
            except RuntimeError as error:
                # Some releases of torch leave the allocator recording, and it then never reuses FSDP's freed buffers.
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(stream.device_index, self._pool)  # type: ignore[arg-type]
                logger.warning("Decoding goes on more slowly without CUDA graphs, whose capture failed: %s", error)
                StepGraphs.capture_failed = True
                return result
        self._graphs[key] = graph, inputs, output
        self.captures += 1
        return result


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _spare_random_state(device: torch.device) -> Iterator[None]:
    """A failed capture can leave the generator's state in capture mode, where dropout raises. So it gets a copy."""
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)
