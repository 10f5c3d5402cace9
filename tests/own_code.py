"""Models, a loss and an augmentation such as a user might write."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from arcring.models.grid.tokenizer import Tokenizer
from arcring.models.grid.transformer import Transformer


class Mixture(nn.Module):
    """Every kind of parameter and buffer. An expert that gets no token on some rank is not run there."""

    def __init__(self, inner, width):
        super().__init__()
        self.inner, self.norm = inner, nn.RMSNorm(width)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.conv = nn.Conv1d(1, 1, 3, padding=1)
        self.scale = nn.Parameter(torch.tensor(0.25))
        self.frozen = nn.Parameter(torch.randn(width, width) / width, requires_grad=False)
        self.unused = nn.Parameter(torch.full((2, 2), 7.0))
        self.register_buffer("signs", torch.randn(width).sign())
        self.register_buffer("ramp", torch.linspace(0, 1, width), persistent=False)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x, gain):
        assert self.scale.dim() == 0
        self.calls += self.training
        hidden = self.norm(x.to(self.norm.weight.dtype)) @ self.frozen * self.signs + self.ramp
        branch = self.conv(hidden[:, None])[:, 0]
        choice = (x[:, :2] > 0.3).sum(1)
        for number, expert in enumerate(self.experts):
            if len(rows := (choice == number).nonzero()[:, 0]):
                branch = branch.index_add(0, rows, expert(hidden[rows]))
        return self.inner(x, gain) + self.scale * branch


class Everything(Transformer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        for block in (*self.encoder, *self.decoder):
            block.feed_forward = Mixture(block.feed_forward, self.settings.width)
        self.never_used = nn.Linear(3, 1)
        nn.init.constant_(self.never_used.weight, 0.5)

    def fsdp_units(self):
        return [*self.encoder, *self.decoder]


class Looped(Transformer):
    """It writes all cells at once, and has an output after each loop. The first loop has no gradient."""

    one_shot = True

    def __init__(self, settings, task_rows, dropout, loops=2):
        super().__init__(settings, task_rows, dropout)
        self.loops = loops

    def fsdp_units(self):
        return self.decoder

    def forward(self, encoder_tokens, decoder_tokens, attention):
        memory = self.encode(encoder_tokens, attention.encoder)
        inputs, positions = self.embed(decoder_tokens)

        def loop(x):
            for block in self.decoder:
                x = block(x + inputs, positions, attention.decoder, *memory, attention.cross)
            return x

        with torch.no_grad():
            states = [loop(inputs)]
        for _ in range(self.loops):
            states.append(loop(states[-1]))
        return [self.logits(x, decoder_tokens) for x in states[1:]]


class ForwardOnly(nn.Module):
    """One layer that runs twice, with an output layer that is tied to the embedding, and a table for the tasks."""

    def __init__(self, settings, task_rows, dropout):
        super().__init__()
        tokenizer, width = Tokenizer(settings), settings.width
        self.symbols, self.task, self.features = (
            tokenizer.symbols,
            tokenizer.columns["task"],
            tokenizer.columns["symbol"],
        )
        self.table = nn.Embedding(tokenizer.table_rows, width)
        nn.init.normal_(self.table.weight, std=0.2)
        self.tasks = nn.Embedding(task_rows * settings.task_copies, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.out = nn.Linear(width, tokenizer.table_rows, bias=False)
        self.out.weight = self.table.weight

    def embed(self, tokens):
        return self.table(tokens[:, self.features :]).sum(1) + self.tasks(tokens[:, self.task])

    def forward(self, encoder_tokens, decoder_tokens, attention):
        memory, x = self.layers[0](self.embed(encoder_tokens))[:, None], self.embed(decoder_tokens)
        for _ in range(2):
            q = self.layers[1](F.rms_norm(x, x.shape[1:]))[:, None]
            x = x + self.layers[2](F.gelu(self.mix(q, attention) + attention.cross(q, memory, memory)))[:, 0]
        return self.out(x)[:, : self.symbols].clone()

    def mix(self, q, attention):
        return attention.decoder(q, q, q)


class SeesTheFuture(ForwardOnly):
    def mix(self, q, attention):
        return q.roll(-1, 0)


class MixesEpisodes(ForwardOnly):
    """Causal, but it takes the tokens of a batch for one sequence."""

    def mix(self, q, attention):
        return q.cumsum(0) / 10


def with_z_loss(logits, targets, tokens):
    assert len(tokens) == len(targets) and (targets >= 0).all()
    return {"cross_entropy": F.cross_entropy(logits, targets, reduction="none"), "z": 0.1 * logits.logsumexp(1) ** 2}


def by_symbol(logits, targets, tokens):
    """Its terms differ between ranks and between micro-batches."""
    losses = F.cross_entropy(logits, targets, reduction="none")
    return {f"symbol{symbol}": losses * (targets == symbol) for symbol in targets.unique().tolist()}


def border(rng):
    """A frame of one colour. The inverse refuses a grid that is too small to have one."""
    colour = int(rng.integers(10))

    def inverse(grid):
        return grid[1:-1, 1:-1]

    return lambda grid: np.pad(grid, 1, constant_values=colour), inverse


def mirror_task(rng):
    grids = [rng.integers(10, size=rng.integers(2, 5, size=2)) for _ in range(3)]
    return {"train": [{"input": grid, "output": grid[:, ::-1]} for grid in grids]}
