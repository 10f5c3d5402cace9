"""Selections of a tensor's rows, which cost no copy when the rows are adjacent."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

Span = tuple[int, int]  # start, stop


def expand(spans: Sequence[Span]) -> np.ndarray:
    """Every position of the spans, in their order."""
    starts, stops = np.array(spans, dtype=np.int64).reshape(-1, 2).T
    sizes = stops - starts
    return np.arange(sizes.sum()) + np.repeat(stops - sizes.cumsum(), sizes)


def total(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Rows:
    """The rows in some spans, in the spans' order."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.count = total(spans)
        self.start = spans[0][0] if spans else 0
        adjacent = all(spans[n - 1][1] == spans[n][0] for n in range(1, len(spans)))
        self.index = None if adjacent else upload(expand(spans), device)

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
