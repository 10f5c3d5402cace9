"""Packed streams on one rank: their tensors and their attention."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from arcring.attention import Layout
from arcring.attention.plan import plan_attention
from arcring.attention.ring import planned_attention
from arcring.data.batches import Attend, Attention

CancelCheck = Callable[[], None]
"""Called between small pieces of work. It raises when the work must be given up."""


def never_cancel() -> None:
    """No-op cancel check."""


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy that the host does not wait for."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def packed_attention(
    encoder: Sequence[int], decoder: Sequence[int], check_cancel: CancelCheck, readers: Sequence[int] | None = None
) -> Attention:
    """Attention for packed sequences of these lengths. Making it needs no device.

    `readers` has the decoder tokens that read each encoder sequence, where several decoder sequences share one.
    """

    def between(queries: Sequence[int], keys: Sequence[int], causal: bool = False) -> Attend:
        layouts = (Layout(lengths, ring_size=1, kind="contiguous") for lengths in (queries, keys))
        plan = plan_attention(*layouts, causal=causal, rank=0)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            check_cancel()
            return planned_attention(q, k, v, plan, None)

        return attend

    return Attention(between(encoder, encoder), between(decoder, decoder, True), between(readers or decoder, encoder))
