"""Half-open spans of token positions, and the rows of a tensor that they select."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

Span = tuple[int, int]  # start, stop
Holding = dict[int, list[Span]]  # The tokens that a rank holds: by sequence, ascending and non-empty spans.


def expand(spans: Sequence[Span], descending: bool = False) -> np.ndarray:
    """Every position of the spans, in their order. `descending` reverses each span."""
    starts, stops = np.array(spans, dtype=np.int64).reshape(-1, 2).T
    sizes = stops - starts
    if descending:
        return np.repeat(starts + sizes.cumsum() - 1, sizes) - np.arange(sizes.sum())
    return np.arange(sizes.sum()) + np.repeat(stops - sizes.cumsum(), sizes)


def total(spans: Iterable[Span]) -> int:
    positions = 0
    for start, stop in spans:  # Planning calls this for every sequence, and a generator is slower.
        positions += stop - start
    return positions


def first_rows(holding: Holding) -> dict[int, int]:
    """The row at which each sequence starts in a tensor of the held tokens."""
    rows, row = {}, 0
    for sequence, spans in holding.items():
        rows[sequence] = row
        row += total(spans)
    return rows


def count_before(spans: list[Span], position: int) -> int:
    """How many positions of the spans lie before this one. If it is held, that is its row."""
    return sum(min(stop, position) - start for start, stop in spans if start < position)


def intersect(spans: list[Span], others: list[Span]) -> list[Span]:
    """The positions that are in both of two ascending lists."""
    common = [(max(span[0], other[0]), min(span[1], other[1])) for span in spans for other in others]
    return [(start, stop) for start, stop in common if start < stop]


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Rows:
    """The rows that some spans cover, in the order of the spans. `index` is None if they are adjacent."""

    def __init__(self, spans: Sequence[Span], device: torch.device, descending: bool = False) -> None:
        self.count = total(spans)
        self.start = spans[0][0] if spans else 0
        adjacent = not descending and all(spans[n - 1][1] == spans[n][0] for n in range(1, len(spans)))
        self.index = None if adjacent else upload(expand(spans, descending), device)

    def covers(self, count: int) -> bool:
        """Whether these are exactly the rows of a tensor with `count` rows, in order."""
        return self.index is None and self.count == count

    def take(self, source: Tensor) -> Tensor:
        if self.index is not None:
            return source.index_select(0, self.index)
        return source if self.count == source.shape[0] else source.narrow(0, self.start, self.count)

    def put(self, target: Tensor, values: Tensor) -> None:
        if self.index is None:
            self.take(target).copy_(values)
        else:
            target.index_copy_(0, self.index, values.to(target.dtype))

    def add(self, target: Tensor, values: Tensor) -> None:
        if self.index is None:
            self.take(target).add_(values)
        else:
            target.index_add_(0, self.index, values.to(target.dtype))
