"""Pre-norm encoder and decoder blocks. `x` is (tokens, width); q, k and v are (tokens, heads, head_dim)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from arcring.config.settings import ModelSettings
from arcring.data.batches import Attend
from arcring.model.embedding import look_up
from arcring.model.initial import TABLE_DEVIATION, Initialiser
from arcring.model.rotary import rotate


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


class Block(nn.Module):
    """Self-attention and a feed-forward layer: all of an encoder block."""

    recompute = "none"
    """What the backward pass computes again: a value of --recompute."""

    def __init__(self, settings: ModelSettings, task_rows: int, dropout: float) -> None:
        super().__init__()
        self.task_embedding = task_table(settings, task_rows, 2 * settings.width, settings.task_modulation)
        self.qkv = Projection(settings, parts=3, rotated=2)
        self.attention_out = Residual(settings.heads * settings.head_dim, settings.width, dropout)
        self.feed_forward = FeedForward(settings, dropout)

    def draw_weights(self, initialiser: Initialiser) -> None:
        if self.task_embedding is not None:
            self.task_embedding = initialiser.normal("task_embedding", self.task_embedding, TABLE_DEVIATION)

    def forward(self, *inputs: Any) -> Tensor:
        return self._run("block", self._compute, *inputs)

    def _compute(self, x: Tensor, positions: Positions, attend: Attend) -> Tensor:
        x, gain = self._modulate(x, positions)
        x = self.attention_out(x, attend(*self.qkv(x, positions, gain)))
        return self._run("feed-forward", self.feed_forward, x, gain)

    def _modulate(self, x: Tensor, positions: Positions) -> tuple[Tensor, Tensor | None]:
        if self.task_embedding is None:
            return x, None
        shifts, gains = self.task_embedding.view(-1, 2 * x.shape[-1]).chunk(2, dim=1)
        return x + look_up(positions.task_rows, shifts.contiguous()), look_up(positions.task_rows, 1 + gains)

    def _run(self, part: str, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        if self.training and self.recompute == part:
            return checkpoint(function, *inputs, use_reentrant=False)
        return function(*inputs)


class DecoderBlock(Block):
    def __init__(self, settings: ModelSettings, task_rows: int, dropout: float) -> None:
        super().__init__(settings, task_rows, dropout)
        self.cross_q = Projection(settings, parts=1, rotated=1)
        self.cross_kv = Projection(settings, parts=2, rotated=1, normalise=False)
        self.cross_out = Residual(settings.heads * settings.head_dim, settings.width, dropout)

    def _compute(  # type: ignore[override]
        self,
        x: Tensor,
        positions: Positions,
        attend: Attend,
        memory: Tensor,
        memory_positions: Positions,
        cross: Attend,
    ) -> Tensor:
        k, v = self.cross_kv(memory, memory_positions)
        return self.decode(x, positions, attend, lambda q: cross(q, k, v))

    def decode(
        self, x: Tensor, positions: Positions, attend: Attend, read_memory: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The block for a caller that already holds the memory's keys and values."""
        x, gain = self._modulate(x, positions)
        x = self.attention_out(x, attend(*self.qkv(x, positions, gain)))
        x = self.cross_out(x, read_memory(*self.cross_q(x, positions, gain)))
        return self._run("feed-forward", self.feed_forward, x, gain)
