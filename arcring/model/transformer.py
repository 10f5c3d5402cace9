"""The encoder-decoder transformer. Its inputs are streams as `arcring.data.tokens` describes them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arcring.config.settings import ModelSettings
from arcring.data.draws import derive_seed
from arcring.data.tokens import FEATURES, TASK, Tokenizer
from arcring.model.blocks import Attend, Block, DecoderBlock, FeedForward, Projection, Residual, Sites, norm
from arcring.model.rotary import frequencies, rotations


class Attention(NamedTuple):
    """The three kinds of attention for one batch. They alone know where an episode starts and ends."""

    encoder: Attend
    decoder: Attend
    cross: Attend


class Transformer(nn.Module):
    """Built without storage: fill it from `initial_weights` once it is sharded, or use `with_weights`."""

    def __init__(
        self, settings: ModelSettings, task_rows: int = 1, dropout: float = 0.0, recompute: str = "none"
    ) -> None:
        super().__init__()
        self.settings, self.dropout = settings, dropout
        self.tokenizer = Tokenizer(settings)
        self._frequencies = frequencies(settings.head_dim)  # Not a buffer, so that no cast rounds it.
        self._named_symbols = torch.from_numpy(self.tokenizer.named_symbols)
        with torch.device("meta"):
            self.feature_embedding = nn.Parameter(torch.empty(self.tokenizer.table_rows, settings.width))
            self.task_embedding = (
                nn.Parameter(torch.empty(task_rows, settings.width)) if settings.task_embedding else None
            )
            self.encoder = nn.ModuleList(
                Block(settings, task_rows, dropout, recompute) for _ in range(settings.encoder_layers)
            )
            self.decoder = nn.ModuleList(
                DecoderBlock(settings, task_rows, dropout, recompute) for _ in range(settings.decoder_layers)
            )
            self.head = nn.Linear(settings.width, self.tokenizer.scores, bias=False)

    def forward(self, encoder_tokens: Tensor, decoder_tokens: Tensor, attention: Attention) -> Tensor:
        """Logits of shape (decoder tokens, symbols)."""
        memory, memory_sites = self.encode(encoder_tokens, attention.encoder)
        x, sites = self.embed(decoder_tokens)
        for block in self.decoder:
            x = block(x, sites, attention.decoder, memory, memory_sites, attention.cross)
        return self.logits(x, decoder_tokens)

    def encode(self, tokens: Tensor, attend: Attend) -> tuple[Tensor, Sites]:
        x, sites = self.embed(tokens)
        for block in self.encoder:
            x = block(x, sites, attend)
        return norm(x), sites

    def embed(self, tokens: Tensor) -> tuple[Tensor, Sites]:
        """Each token's vector, and its site."""
        task_rows = tokens[:, TASK].contiguous()
        x = (sum_by_product if tokens.is_cuda else sum_by_lookup)(self.feature_embedding, tokens[:, FEATURES:])
        if self.task_embedding is not None:
            x = x + F.embedding(task_rows, self.task_embedding)
        if self._frequencies.device != tokens.device:
            self._frequencies = self._frequencies.to(tokens.device)
            self._named_symbols = self._named_symbols.to(tokens.device)
        x = F.dropout(x.to(self.feature_embedding.dtype), self.dropout, self.training)
        return x, Sites(rotations(tokens[:, :TASK], self._frequencies), task_rows)

    def logits(self, x: Tensor, tokens: Tensor) -> Tensor:
        scores = F.linear(norm(_at_least_float32(x)), _at_least_float32(self.head.weight))
        if not self.settings.copy_head:
            return scores
        # Each copyable cue has a score too, which goes to the symbol that it names. One more column takes the rest.
        own, copied = scores.tensor_split([self.tokenizer.symbols], dim=1)
        named = self._named_symbols[tokens[:, self.tokenizer.copyable]]
        return F.pad(own, (0, 1)).scatter_add(1, named, copied)[:, :-1]

    def compile_blocks(self) -> None:
        """Compile the stretches between attention calls, once for every number of tokens."""
        for module in self.modules():
            if isinstance(module, Projection | FeedForward):
                module.compile(dynamic=True)

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, one at a time. Each depends on the seed and its name alone, never on the topology."""
        for name, parameter in self.named_parameters():
            if name.endswith("embedding"):
                deviation = 0.1
            else:
                module = self.get_submodule(name.removesuffix(".weight"))
                starts_small = isinstance(module, Residual) or module is self.head
                deviation = (0.1 if starts_small else 1.0) * parameter.shape[1] ** -0.5
            generator = torch.Generator().manual_seed(derive_seed("weights", seed, name))
            yield name, deviation * torch.randn(parameter.shape, generator=generator)

    def with_weights(
        self, weights: Mapping[str, Tensor], device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> "Transformer":
        """Make this a plain, unsharded model that holds a copy of `weights`."""
        copies = {name: weight.detach().to(device, dtype, copy=True) for name, weight in weights.items()}
        self.load_state_dict(copies, assign=True)
        return self


def with_task_rows(weights: Mapping[str, Tensor], rows: list[int]) -> dict[str, Tensor]:
    """The same model's weights for another list of tasks, each of which takes over one of the present `rows`."""
    return {name: weight[rows] if name.endswith("task_embedding") else weight for name, weight in weights.items()}


def sum_by_lookup(table: Tensor, rows: Tensor) -> Tensor:
    """For each token, the sum of its distinct `rows` of `table`."""
    return F.embedding_bag(rows, _at_least_float32(table), mode="sum")


def sum_by_product(table: Tensor, rows: Tensor) -> Tensor:
    """The same for a GPU, where the lookup's backward queues up on the rows that most tokens share."""
    table = F.pad(table, (0, 0, 0, -len(table) % 8))  # Tensor cores need aligned rows.
    return table.new_zeros(len(rows), len(table)).scatter_(1, rows.long(), 1.0) @ table


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
