"""The stock model: a pre-norm encoder-decoder. Its inputs are streams as `tokenizer.py` describes them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from arcring.config.settings import ModelSettings
from arcring.data.augmentation import COLOURS
from arcring.data.batches import Attend, Attention
from arcring.models.cache import CachedAttend
from arcring.models.grid.layers import (
    TABLE_DEVIATION,
    FeedForward,
    Initialiser,
    Linear,
    OutputLayer,
    Positions,
    Projection,
    Residual,
    at_least_float32,
    frequencies,
    look_up,
    norm,
    rotations,
    sum_by_lookup,
    sum_by_product,
    task_table,
)
from arcring.models.grid.tokenizer import FEATURES, TASK, Column, Tokenizer

FIRST_GATED = int(Column.FROM_TOP)
INITIAL_GATE = 0.3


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
        x, gain = self._modulate(x, positions)
        x = self.attention_out(x, attend(*self.qkv(x, positions, gain)))
        keys_and_values = () if isinstance(cross, CachedAttend) else self.cross_kv(memory, memory_positions)
        x = self.cross_out(x, cross(*self.cross_q(x, positions, gain), *keys_and_values))
        return self._run("feed-forward", self.feed_forward, x, gain)


class Transformer(nn.Module):
    """The stock model. A subclass may replace or add modules once this constructor has run."""

    def __init__(self, settings: ModelSettings, task_rows: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.settings, self.dropout = settings, dropout
        self.tokenizer = Tokenizer(settings)
        self._frequencies = frequencies(settings.head_dim)  # Not a buffer, so that no cast rounds it.
        self._named_symbols = torch.from_numpy(self.tokenizer.named_symbols)
        with torch.device("meta"):
            self.feature_embedding = nn.Parameter(torch.empty(self.tokenizer.table_rows, settings.width))
            self.task_embedding = task_table(settings, task_rows, settings.width, settings.task_embedding)
            self.task_gates = task_table(
                settings, task_rows, len(self.tokenizer.offsets) - FIRST_GATED, settings.task_gates
            )
            self.task_gains = task_table(settings, task_rows, self.tokenizer.scores, settings.task_gates)
            self.encoder = nn.ModuleList(Block(settings, task_rows, dropout) for _ in range(settings.encoder_layers))
            self.decoder = nn.ModuleList(
                DecoderBlock(settings, task_rows, dropout) for _ in range(settings.decoder_layers)
            )
            self.head = OutputLayer(settings.width, self.tokenizer.scores, initial_gain=0.1)
        if torch.get_default_device().type != "meta":
            self._draw_all_weights()

    def _draw_all_weights(self) -> None:
        seed = (torch.initial_seed() + 2**63) % 2**64 - 2**63  # torch keeps a negative seed as an unsigned one.
        initialiser = Initialiser(seed, "")
        self.feature_embedding = initialiser.normal("feature_embedding", self.feature_embedding, TABLE_DEVIATION)
        if self.task_embedding is not None:
            self.task_embedding = initialiser.normal("task_embedding", self.task_embedding, TABLE_DEVIATION)
        if self.task_gates is not None and self.task_gains is not None:
            self.task_gates = nn.Parameter(torch.full(self.task_gates.shape, INITIAL_GATE))
            self.task_gains = nn.Parameter(torch.ones(self.task_gains.shape))
        for path, module in self.named_modules():
            if isinstance(module, Linear | Block):
                module.draw_weights(Initialiser(seed, path))
        if self.settings.copy_init:
            open_copy_path(dict(self.named_parameters()))

    def forward(self, encoder_tokens: Tensor, decoder_tokens: Tensor, attention: Attention) -> Tensor:
        """Logits of shape (decoder tokens, symbols)."""
        if isinstance(attention.cross, CachedAttend):  # Nothing reads the memory, so the encoder need not run.
            memory, memory_positions = x, positions = self.embed(decoder_tokens)
        else:
            memory, memory_positions = self.encode(encoder_tokens, attention.encoder)
            x, positions = self.embed(decoder_tokens)
        for block in self.decoder:
            x = block(x, positions, attention.decoder, memory, memory_positions, attention.cross)
        return self.logits(x, decoder_tokens)

    def encode(self, tokens: Tensor, attend: Attend) -> tuple[Tensor, Positions]:
        x, positions = self.embed(tokens)
        for block in self.encoder:
            x = block(x, positions, attend)
        return norm(x), positions

    def embed(self, tokens: Tensor) -> tuple[Tensor, Positions]:
        """Each token's vector, and its position."""
        task_rows = tokens[:, TASK].contiguous()
        gates = None
        if self.task_gates is not None:
            gates = look_up(
                task_rows,
                F.pad(self.task_gates.view(-1, tokens.shape[1] - FIRST_GATED), (FIRST_GATED - FEATURES, 0), value=1.0),
            )
        x = (sum_by_product if tokens.is_cuda else sum_by_lookup)(self.feature_embedding, tokens[:, FEATURES:], gates)
        if self.task_embedding is not None:
            x = x + look_up(task_rows, self.task_embedding.view(-1, x.shape[1]))
        if self._frequencies.device != tokens.device:
            self._frequencies = self._frequencies.to(tokens.device)
            self._named_symbols = self._named_symbols.to(tokens.device)
        x = F.dropout(x.to(self.feature_embedding.dtype), self.dropout, self.training)
        return x, Positions(rotations(tokens[:, :TASK], self._frequencies), task_rows)

    def logits(self, x: Tensor, tokens: Tensor) -> Tensor:
        normed = norm(at_least_float32(x))
        scores = self.head(normed if isinstance(self.head, OutputLayer) else normed.to(x.dtype))
        if self.task_gains is not None:
            scores = scores * look_up(tokens[:, TASK], self.task_gains.view(-1, scores.shape[1]))
        if not self.settings.copy_head:
            return scores
        # Each copyable feature has a score too, added to the symbol that it names. A spare column takes those of none.
        own, copied = scores.tensor_split([self.tokenizer.symbols], dim=1)
        named = self._named_symbols[tokens[:, self.tokenizer.copyable]]
        return F.pad(own, (0, 1)).scatter_add(1, named, copied)[:, :-1].clone()  # FSDP warns of a view.


@torch.no_grad()
def open_copy_path(weights: Mapping[str, Tensor]) -> None:
    """--copy-init: a cell's colour starts in the first 10 channels, and passes through cross-attention to its logit.

    Then only where to look is left to learn. From random weights, neither half has a gradient until the other works.
    """
    identity = torch.eye(COLOURS)
    weights["feature_embedding"][:, :COLOURS] = 0
    weights["feature_embedding"][:COLOURS, :COLOURS] = 5 * identity
    weights["head.weight"][:COLOURS, :COLOURS] += 0.7 * identity
    for name, weight in weights.items():
        if name.endswith("cross_kv.weight"):
            values = weight[len(weight) // 2 :]
            values[:COLOURS] = 0
            values[:COLOURS, :COLOURS] = identity
        elif name.endswith("cross_out.weight"):
            weight[:COLOURS, :COLOURS] += 1.5 * identity
