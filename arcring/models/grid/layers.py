"""The stock model's layers. `x` is (tokens, width); q, k and v are (tokens, heads, head_dim)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arcring.config.settings import ModelSettings
from arcring.tasks.draws import derive_seed

TABLE_DEVIATION = 0.1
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


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def look_up(rows: Tensor, table: Tensor) -> Tensor:
    """As `F.embedding`, whose backward on a CPU sums in the table's format: in bfloat16 1,000 ones make 256."""
    return F.embedding(rows, table if table.is_cuda else at_least_float32(table)).to(table.dtype)


def sum_by_lookup(table: Tensor, rows: Tensor, gates: Tensor | None) -> Tensor:
    """Each token's vector: the sum of its distinct `rows` of the table, each times its gate where there are gates."""
    weights = None if gates is None else at_least_float32(gates)
    return F.embedding_bag(rows, at_least_float32(table), mode="sum", per_sample_weights=weights)


def sum_by_product(table: Tensor, rows: Tensor, gates: Tensor | None) -> Tensor:
    """The same for a GPU, where the lookup's backward is slow: most tokens add to the same few rows."""
    table = F.pad(table, (0, 0, 0, -len(table) % 8))  # Tensor cores need aligned rows.
    weights = table.new_ones(rows.shape) if gates is None else gates
    return table.new_zeros(len(rows), len(table)).scatter_(1, rows.long(), weights) @ table


class Initialiser(NamedTuple):
    """Draws the weights of the module at `path`, each from a generator that depends on the seed and its name alone."""

    seed: int
    path: str

    def normal(self, name: str, like: Tensor, deviation: float) -> nn.Parameter:
        seed = derive_seed("weights", self.seed, f"{self.path}.{name}" if self.path else name)
        return nn.Parameter(deviation * torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)))


class Positions(NamedTuple):
    """What every block knows of the tokens beside their vectors."""

    rotation: Tensor
    task_rows: Tensor


def norm(x: Tensor, gain: Tensor | None = None) -> Tensor:
    # The only gain is a task's. One that all tokens share would just rescale the matrix that follows.
    x = F.layer_norm(x, x.shape[-1:])
    return x if gain is None else x * gain


def _normal(shape: tuple[int, ...], deviation: float) -> Tensor:
    """For a module that is built by itself. `Transformer` builds its modules without storage, and draws by name."""
    values = torch.empty(shape)
    return values if values.is_meta else values.normal_(std=deviation)


def task_table(settings: ModelSettings, task_rows: int, columns: int, wanted: bool) -> nn.Parameter | None:
    """A task's copies lie side by side in its row. For a lookup, view the table with a row for each copy."""
    return nn.Parameter(_normal((task_rows, settings.task_copies * columns), TABLE_DEVIATION)) if wanted else None


class Linear(nn.Linear):
    """Without a bias. Its initial weights keep the size of its input, times `initial_gain`."""

    def __init__(self, in_features: int, out_features: int, initial_gain: float = 1.0) -> None:
        self.deviation = initial_gain * in_features**-0.5
        super().__init__(in_features, out_features, bias=False)

    def reset_parameters(self) -> None:
        self.weight.data = _normal(self.weight.shape, self.deviation)

    def draw_weights(self, initialiser: Initialiser) -> None:
        self.weight = initialiser.normal("weight", self.weight, self.deviation)


class Projection(Linear):
    """Tokens to `parts` sets of heads, of which the first `rotated` get rotary positions."""

    def __init__(self, settings: ModelSettings, parts: int, rotated: int, normalise: bool = True) -> None:
        super().__init__(settings.width, parts * settings.heads * settings.head_dim)
        self.shape = (parts, settings.heads, settings.head_dim)
        self.rotated, self.normalise = rotated, normalise

    def forward(self, x: Tensor, positions: Positions, gain: Tensor | None = None) -> list[Tensor]:  # type: ignore[override]
        parts = F.linear(norm(x, gain) if self.normalise else x, self.weight).unflatten(-1, self.shape).unbind(-3)
        return [*(rotate(part, positions.rotation) for part in parts[: self.rotated]), *parts[self.rotated :]]


class Residual(Linear):
    """The end of a branch: project, drop out, and add to the residual stream."""

    def __init__(self, features: int, width: int, dropout: float) -> None:
        super().__init__(features, width, initial_gain=0.1)
        self.dropout = dropout

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:  # type: ignore[override]
        return x + F.dropout(F.linear(branch.flatten(1), self.weight), self.dropout, self.training)


class FeedForward(nn.Module):
    """SwiGLU. It returns the residual stream with its branch added."""

    def __init__(self, settings: ModelSettings, dropout: float) -> None:
        super().__init__()
        self.gate = Linear(settings.width, settings.feed_forward_width)
        self.up = Linear(settings.width, settings.feed_forward_width)
        self.down = Residual(settings.feed_forward_width, settings.width, dropout)

    def forward(self, x: Tensor, gain: Tensor | None) -> Tensor:
        normed = norm(x, gain)
        return self.down(x, F.silu(self.gate(normed)) * self.up(normed))


class OutputLayer(Linear):
    """It multiplies in float32, whatever the format of the blocks."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return F.linear(at_least_float32(x), at_least_float32(self.weight))
