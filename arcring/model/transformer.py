"""The encoder-decoder transformer. Its inputs are streams as `arcring.data.tokenizer` describes them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arcring.config.settings import ModelSettings
from arcring.data.batches import Attend, Attention
from arcring.data.tokenizer import FEATURES, TASK, Column, Tokenizer
from arcring.model.blocks import Block, DecoderBlock, Linear, Positions, norm, task_table
from arcring.model.embedding import at_least_float32, look_up, sum_by_lookup, sum_by_product
from arcring.model.initial import TABLE_DEVIATION, Initialiser, open_copy_path
from arcring.model.rotary import frequencies, rotations

FIRST_GATED = int(Column.FROM_TOP)
INITIAL_GATE = 0.3


class OutputLayer(Linear):
    """It multiplies in float32, whatever the format of the blocks."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return F.linear(at_least_float32(x), at_least_float32(self.weight))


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
