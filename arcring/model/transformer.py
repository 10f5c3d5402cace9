"""The encoder-decoder transformer. Its inputs are streams as `arcring.data.tokenizer` describes them."""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arcring.config.settings import ModelSettings
from arcring.data.batches import Attend, Attention
from arcring.data.tokenizer import FEATURES, TASK, Column, Tokenizer
from arcring.model.blocks import Block, DecoderBlock, FeedForward, Positions, Projection, norm, task_table
from arcring.model.embedding import sum_by_lookup, sum_by_product
from arcring.model.initial import initial_weight
from arcring.model.rotary import frequencies, rotations

PER_TASK = ("task_embedding", "task_gates", "task_gains")
"""The endings of the names of weights that have a row for each task."""
TABLES = ("feature_embedding", *PER_TASK)
FIRST_GATED = int(Column.FROM_TOP)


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
            self.task_embedding = task_table(settings, task_rows, settings.width, settings.task_embedding)
            self.task_gates = task_table(
                settings, task_rows, len(self.tokenizer.offsets) - FIRST_GATED, settings.task_gates
            )
            self.task_gains = task_table(settings, task_rows, self.tokenizer.scores, settings.task_gates)
            self.encoder = nn.ModuleList(
                Block(settings, task_rows, dropout, recompute) for _ in range(settings.encoder_layers)
            )
            self.decoder = nn.ModuleList(
                DecoderBlock(settings, task_rows, dropout, recompute) for _ in range(settings.decoder_layers)
            )
            self.head = nn.Linear(settings.width, self.tokenizer.scores, bias=False)

    def forward(self, encoder_tokens: Tensor, decoder_tokens: Tensor, attention: Attention) -> Tensor:
        """Logits of shape (decoder tokens, symbols)."""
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
        """Each token's vector, and its site."""
        task_rows = tokens[:, TASK].contiguous()
        gates = None
        if self.task_gates is not None:
            gates = F.embedding(
                task_rows,
                F.pad(self.task_gates.view(-1, tokens.shape[1] - FIRST_GATED), (FIRST_GATED - FEATURES, 0), value=1.0),
            )
        x = (sum_by_product if tokens.is_cuda else sum_by_lookup)(self.feature_embedding, tokens[:, FEATURES:], gates)
        if self.task_embedding is not None:
            x = x + F.embedding(task_rows, self.task_embedding.view(-1, x.shape[1]))
        if self._frequencies.device != tokens.device:
            self._frequencies = self._frequencies.to(tokens.device)
            self._named_symbols = self._named_symbols.to(tokens.device)
        x = F.dropout(x.to(self.feature_embedding.dtype), self.dropout, self.training)
        return x, Positions(rotations(tokens[:, :TASK], self._frequencies), task_rows)

    def logits(self, x: Tensor, tokens: Tensor) -> Tensor:
        scores = F.linear(norm(_at_least_float32(x)), _at_least_float32(self.head.weight))
        if self.task_gains is not None:
            scores = scores * F.embedding(tokens[:, TASK], self.task_gains.view(-1, scores.shape[1]))
        if not self.settings.copy_head:
            return scores
        # Each copyable cue has a score too, which goes to the symbol that it names. One more column takes the rest.
        own, copied = scores.tensor_split([self.tokenizer.symbols], dim=1)
        named = self._named_symbols[tokens[:, self.tokenizer.copyable]]
        return F.pad(own, (0, 1)).scatter_add(1, named, copied)[:, :-1].clone()  # FSDP warns of a view.

    def compile_blocks(self) -> None:
        """Compile the stretches between attention calls, once for every number of tokens."""
        for module in self.modules():
            if isinstance(module, Projection | FeedForward):
                module.compile(dynamic=True)

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, one at a time."""
        for name, parameter in self.named_parameters():
            yield name, initial_weight(name, parameter.shape, self.settings, seed)

    def with_weights(
        self, weights: Mapping[str, Tensor], device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> "Transformer":
        """Make this a plain, unsharded model that holds a copy of `weights`."""
        copies = {name: weight.detach().to(device, dtype, copy=True) for name, weight in weights.items()}
        self.load_state_dict(copies, assign=True)
        return self


def with_task_rows(weights: Mapping[str, Tensor], rows: list[int]) -> dict[str, Tensor]:
    """The same model's weights for another list of tasks, each of which takes over one of the present `rows`."""
    return {name: weight[rows] if name.endswith(PER_TASK) else weight for name, weight in weights.items()}


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
