"""Greedy decoding of many episodes at once. Only sizes can stand first and only colours after, so answers are valid."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from arcring.data.augmentation import COLOURS
from arcring.data.episodes import SIZE_TOKENS, Episode
from arcring.data.features import INPUT_NEIGHBOURS, OUTPUT_NEIGHBOURS, OUTSIDE
from arcring.data.tokenizer import Column, Stream, Tokenizer, size_symbol
from arcring.inference.cache import Cache
from arcring.inference.graphs import Repeater
from arcring.inference.packed import CancelCheck, never_cancel
from arcring.model.transformer import Transformer
from arcring.tasks.task import Grid

LONGEST_STRETCH = 256
# Not cuDNN's, which builds a plan for every new length.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Generated(NamedTuple):
    """An answer with its view undone."""

    grid: Grid
    log_probability: float
    runner_up: Grid
    """The same grid with its least sure cell in that cell's second colour."""
    margin: float
    """By how much log-probability that second colour lost."""


@torch.no_grad()
def generate(
    model: Transformer,
    episodes: Sequence[Episode],
    tokens: int,
    check_cancel: CancelCheck = never_cancel,
    repeater: Repeater | None = None,
) -> list[Generated]:
    """Answer one batch. Answers that turn out too large for a cache of `tokens` are written in several groups."""
    repeater = repeater or Repeater(model.feature_embedding.device)
    answers: dict[int, Generated] = {}
    with sdpa_kernel(KERNELS):
        cache, shapes, size_scores = _choose_sizes(model, episodes, check_cancel)
        cells = [height * width for height, width in shapes]
        for rows in _groups(cells, max(cache.memory_lengths) + cache.prompt + SIZE_TOKENS, tokens):
            sheet = DecodeState(model, [episodes[row] for row in rows], [shapes[row] for row in rows])
            _write(sheet, cache.select(rows, cells[rows[0]]), repeater, check_cancel)
            for row, scores in zip(rows, sheet.log_probabilities(), strict=True):
                answers[row] = read_answer(episodes[row], shapes[row], size_scores[row], scores)
    return [answers[row] for row in range(len(episodes))]


def read_answer(episode: Episode, shape: tuple[int, int], size_score: float, scores: np.ndarray) -> Generated:
    """The greedy answer of these (cells, colours) log-probabilities."""
    cells, every = scores.argmax(1).astype(np.uint8), np.arange(len(scores))
    best, others = scores[every, cells], scores.copy()
    others[every, cells] = -np.inf
    margins = best - others.max(1)
    doubt, changed = margins.argmin(), cells.copy()
    changed[doubt] = others[doubt].argmax()
    grid, runner_up = (episode.view.undo(flat.reshape(shape)) for flat in (cells, changed))
    return Generated(grid, size_score + float(best.sum()), runner_up, float(margins[doubt]))


def _choose_sizes(
    model: Transformer, episodes: Sequence[Episode], check_cancel: CancelCheck
) -> tuple[Cache, list[tuple[int, int]], list[float]]:
    """The cache up to the size tokens, each answer's shape under its view, and that shape's log-probability."""
    device = model.feature_embedding.device
    streams = [model.tokenizer(episode._replace(answer=np.zeros((1, 1), np.uint8))) for episode in episodes]
    prompts = [stream.decoder[: -SIZE_TOKENS - 1] for stream in streams]
    cache = Cache.prefill(model, [stream.encoder for stream in streams], prompts, check_cancel)
    tokens = torch.from_numpy(np.stack([stream.decoder[-SIZE_TOKENS - 1 : -1] for stream in streams], 1)).to(device)

    def choose(position: int) -> tuple[Tensor, Tensor]:
        logits = cache.step(tokens[position], torch.tensor([position], device=device), position + 1)
        score, index = logits[:, COLOURS:].log_softmax(1).max(1)
        return score, index + 1

    height_score, heights = choose(0)
    tokens[1, :, Column.SYMBOL] = heights + (size_symbol(0) + int(model.tokenizer.offsets[Column.SYMBOL]))
    width_score, widths = choose(1)
    return cache, list(zip(heights.tolist(), widths.tolist(), strict=True)), (height_score + width_score).tolist()


def _groups(cells: Sequence[int], read: int, tokens: int) -> Iterator[list[int]]:
    """Rows with the longest answers first, so that finished rows drop off the end and nothing has to move."""
    rows = sorted(range(len(cells)), key=lambda row: -cells[row])
    while rows:
        count = max(1, tokens // (read + cells[rows[0]]))
        yield rows[:count]
        rows = rows[count:]


class DecodeState:
    """Answers of known shapes, longest first, as they are written on the device.

    What a token holds apart from earlier cells comes from the tokenizer. Each step gathers the rest from `symbols`.
    """

    def __init__(self, model: Transformer, episodes: Sequence[Episode], shapes: Sequence[tuple[int, int]]) -> None:
        tokenizer, device = model.tokenizer, model.feature_embedding.device
        self.cells = [height * width for height, width in shapes]
        rows, steps = len(shapes), self.cells[0]
        blanks = np.empty((steps, rows, len(tokenizer.offsets)), np.int32)
        for row, (episode, shape) in enumerate(zip(episodes, shapes, strict=True)):
            stream = _blank_cells(tokenizer, episode, shape)
            blanks[: len(stream), row], blanks[len(stream) :, row] = stream, stream[-1]
        self._blanks = torch.from_numpy(blanks).to(device)
        neighbours = OUTPUT_NEIGHBOURS if model.settings.neighbours else ()
        first = Column.CUES + len(INPUT_NEIGHBOURS)
        columns = [int(Column.SYMBOL), *range(first, first + len(neighbours))]
        self._columns = torch.tensor(columns, device=device)
        self._offsets = torch.from_numpy(tokenizer.offsets[columns]).to(device)
        widths = torch.tensor([width for _, width in shapes], device=device)
        self._sources = _sources(widths, steps, neighbours)
        # For each row: what lies beyond the edge, the width, and the cells. A cell's index is thus its position.
        self.symbols = torch.full((rows, SIZE_TOKENS + steps), OUTSIDE, dtype=torch.int32, device=device)
        self.symbols[:, 1] = widths + size_symbol(0)
        self._scores = torch.zeros(steps, rows, COLOURS, device=device)
        self.cell = torch.zeros(1, dtype=torch.int64, device=device)

    def tokens(self, rows: int) -> Tensor:
        """The tokens from which the first `rows` predict their next cell."""
        earlier = self.symbols[:rows].gather(1, self._sources[:, :rows].index_select(0, self.cell)[0])
        return (
            self._blanks[:, :rows].index_select(0, self.cell)[0].index_copy_(1, self._columns, earlier + self._offsets)
        )

    def step(self, cache: Cache, rows: int, window: int) -> None:
        position = self.cell + SIZE_TOKENS
        scores = cache.step(self.tokens(rows), position, SIZE_TOKENS + window)[:, :COLOURS].float().log_softmax(1)
        self._scores[:, :rows].index_copy_(0, self.cell, scores[None])
        self.symbols[:rows].index_copy_(1, position, scores.argmax(1, keepdim=True).int())
        self.cell += 1

    def log_probabilities(self) -> list[np.ndarray]:
        scores = self._scores.cpu().numpy()
        return [scores[:cells, row] for row, cells in enumerate(self.cells)]


def _blank_cells(tokenizer: Tokenizer, episode: Episode, shape: tuple[int, int]) -> Stream:
    blank = episode.view.undo(np.zeros(shape, np.uint8))
    return tokenizer(episode._replace(context=(), slots=(), answer=blank)).decoder[-blank.size :]


def _sources(widths: Tensor, steps: int, neighbours: Sequence[tuple[int, int]]) -> Tensor:
    """(steps, rows, 1 + neighbours): where `DecodeState.symbols` holds each cell's predecessor and neighbours."""
    cell = torch.arange(steps, device=widths.device)[:, None]
    row, column = cell // widths, cell % widths
    sources = [(cell + SIZE_TOKENS - 1).expand_as(row)]
    for down, right in neighbours:
        inside = (row + down >= 0) & (column + right >= 0) & (column + right < widths)
        sources.append((SIZE_TOKENS + cell + down * widths + right) * inside)
    return torch.stack(sources, dim=-1)


def _write(sheet: DecodeState, cache: Cache, repeater: Repeater, check_cancel: CancelCheck) -> None:
    """Write every cell, in stretches of steps that have the same shapes."""
    written, rows = 0, len(sheet.cells)
    while written < sheet.cells[0]:
        while sheet.cells[rows - 1] <= written:
            rows -= 1
        # A static stretch carries its finished rows along until they are half of all.
        end = min(sheet.cells[(rows - 1) // 2], written + LONGEST_STRETCH) if repeater.static else written + 1
        repeater.repeat(partial(sheet.step, cache, rows, end), end - written, check_cancel)
        written = end
