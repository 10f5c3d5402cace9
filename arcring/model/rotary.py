"""Rotary positions over a token's row, column and demonstration slot."""

import torch
from torch import Tensor

FASTEST, SLOWEST = 1.6, 0.04
"""Radians per cell: the fastest tells neighbours apart, and the slowest does not wrap on the largest grids."""
SLOT_FREQUENCIES = (2.4, 0.9, 1.7, 0.4)


def frequencies(head_dim: int) -> Tensor:
    """(3, head_dim / 2): how fast each pair of a head's channels rotates along each axis. Some pairs never rotate."""
    pairs = head_dim // 2
    spatial = max(2, 3 * pairs // 8)
    slots = torch.tensor(SLOT_FREQUENCIES[: (pairs - 2 * spatial + 1) // 2], device="cpu")
    table = torch.zeros(3, pairs, device="cpu")
    table[0, :spatial] = FASTEST * (SLOWEST / FASTEST) ** torch.linspace(0, 1, spatial, device="cpu")
    table[1, spatial : 2 * spatial] = table[0, :spatial]
    table[2, 2 * spatial : 2 * spatial + len(slots)] = slots
    return table


def rotations(positions: Tensor, table: Tensor) -> Tensor:
    """(tokens, 3) coordinates to (tokens, 1, head_dim / 2, 2) cosines and sines, in float32."""
    angles = (positions[:, :, None] * table).sum(1, keepdim=True)  # Not a matrix product, which TF32 would round.
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotate (tokens, heads, head_dim) by `rotations`."""
    pairs = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (x.shape[-1] // 2, 2))
    if torch.compiler.is_compiling():  # The compiler fuses real arithmetic and cannot fuse complex.
        (real, imaginary), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
        rotated = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation))
    return rotated.flatten(-2).to(x.dtype)
