"""Packed streams on one rank: their tensors and their attention."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from arcring.attention import Layout, ring_attention
from arcring.data.batches import Attend

CancelCheck = Callable[[], None]
"""Called between small pieces of work. It raises when the work must be given up."""


def never_cancel() -> None:
    """No-op cancel check."""


def pack(streams: Sequence[np.ndarray], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(streams)).to(device)


def packed_attention(
    queries: Sequence[int], keys: Sequence[int], check_cancel: CancelCheck, causal: bool = False
) -> Attend:
    """Attention between packed sequences of these lengths."""
    layouts = Layout(queries, ring_size=1, kind="contiguous"), Layout(keys, ring_size=1, kind="contiguous")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        check_cancel()
        return ring_attention(q, k, v, *layouts, causal=causal)

    return attend
