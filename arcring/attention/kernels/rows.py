"""Selections of a tensor's rows, which cost no copy when the rows are adjacent."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from arcring.attention.spans import Span, expand, total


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
