"""Pre-norm encoder and decoder blocks. `x` is (tokens, width); q, k and v are (tokens, heads, head_dim)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from arcring.config.settings import ModelSettings
from arcring.data.batches import Attend
from arcring.model.rotary import rotate


class Positions(NamedTuple):
    """What every block knows of the tokens beside their vectors."""

    rotation: Tensor
    task_rows: Tensor


def norm(x: Tensor, gain: Tensor | None = None) -> Tensor:
    # The only gain is a task's. One that all tokens share would just rescale the matrix that follows.
    x = F.layer_norm(x, x.shape[-1:])
    return x if gain is None else x * gain


def task_table(settings: ModelSettings, task_rows: int, columns: int, wanted: bool) -> nn.Parameter | None:
    """A task's copies lie side by side in its row. Tokens count the copies as rows, so view it so to look them up."""
    return nn.Parameter(torch.empty(task_rows, settings.task_copies * columns)) if wanted else None


class Projection(nn.Linear):
    """Tokens to `parts` sets of heads, of which the first `turned` get rotary positions."""

    def __init__(self, settings: ModelSettings, parts: int, turned: int, normalise: bool = True) -> None:
        super().__init__(settings.width, parts * settings.heads * settings.head_dim, bias=False)
        self.shape = (parts, settings.heads, settings.head_dim)
        self.turned, self.normalise = turned, normalise

    def forward(self, x: Tensor, positions: Positions, gain: Tensor | None = None) -> list[Tensor]:  # type: ignore[override]
        parts = F.linear(norm(x, gain) if self.normalise else x, self.weight).unflatten(-1, self.shape).unbind(-3)
        return [*(rotate(part, positions.rotation) for part in parts[: self.turned]), *parts[self.turned :]]


class Residual(nn.Linear):
    """The end of a branch: project, drop out, and add to the stream."""

    def __init__(self, features: int, width: int, dropout: float) -> None:
        super().__init__(features, width, bias=False)
        self.dropout = dropout

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:  # type: ignore[override]
        return x + F.dropout(F.linear(branch.flatten(1), self.weight), self.dropout, self.training)


class FeedForward(nn.Module):
    def __init__(self, settings: ModelSettings, dropout: float) -> None:
        super().__init__()
        self.gate = nn.Linear(settings.width, settings.feed_forward_width, bias=False)
        self.up = nn.Linear(settings.width, settings.feed_forward_width, bias=False)
        self.down = Residual(settings.feed_forward_width, settings.width, dropout)

    def forward(self, x: Tensor, gain: Tensor | None) -> Tensor:
        normed = norm(x, gain)
        return self.down(x, F.silu(self.gate(normed)) * self.up(normed))


class Block(nn.Module):
    """Self-attention and a feed-forward layer: all of an encoder block."""

    def __init__(self, settings: ModelSettings, task_rows: int, dropout: float, recompute: str) -> None:
        super().__init__()
        self.recompute = recompute
        self.task_embedding = task_table(settings, task_rows, 2 * settings.width, settings.task_modulation)
        self.qkv = Projection(settings, parts=3, turned=2)
        self.attention_out = Residual(settings.heads * settings.head_dim, settings.width, dropout)
        self.feed_forward = FeedForward(settings, dropout)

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
        return x + F.embedding(positions.task_rows, shifts.contiguous()), F.embedding(positions.task_rows, 1 + gains)

    def _run(self, part: str, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        if self.training and self.recompute == part:
            return checkpoint(function, *inputs, use_reentrant=False)
        return function(*inputs)


class DecoderBlock(Block):
    def __init__(self, settings: ModelSettings, task_rows: int, dropout: float, recompute: str) -> None:
        super().__init__(settings, task_rows, dropout, recompute)
        self.cross_q = Projection(settings, parts=1, turned=1)
        self.cross_kv = Projection(settings, parts=2, turned=1, normalise=False)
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
