"""Greedy decoding of many episodes at once. Only sizes can stand first and only colours after, so answers are valid."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from itertools import accumulate, chain, groupby, pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from arcring.config.settings import ModelSettings
from arcring.data.augmentation import COLOURS
from arcring.data.episodes import SIZE_TOKENS, Episode
from arcring.data.loader import prefetch
from arcring.data.tokenizer import Column, Tokenizer
from arcring.inference.buckets import Buckets, Shape, step_shapes
from arcring.inference.cache import Cache, KeyValueBuffer
from arcring.inference.decode_state import Choices, DecodeState
from arcring.inference.graphs import StepGraphs
from arcring.inference.packed import CancelCheck, never_cancel, to_device
from arcring.inference.prompts import BlankCells, Prompts, tokenize_cells, tokenize_prompts
from arcring.inference.uncached import Prefixes
from arcring.model.building import autocast_for, supports_cache
from arcring.model.transformer import Transformer
from arcring.tasks.task import Grid

# Not cuDNN's, which builds a plan for every new length.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Generated(NamedTuple):
    """An answer with its view undone. A grid is None if --augment cannot be undone on it."""

    grid: Grid | None
    log_probability: float
    runner_up: Grid | None
    """The same grid with its least certain cell in that cell's second colour."""
    margin: float
    """By how much log-probability that second colour lost."""


class Group(NamedTuple):
    """Rows of a batch whose sizes are chosen, and whose answers fit one cache. The longest answers come first."""

    prompts: Prompts
    cache: Cache | Prefixes
    rows: list[int]
    shapes: list[tuple[int, int]]
    size_scores: list[float]


class GreedyDecoder:
    def __init__(self, model: nn.Module, settings: ModelSettings, buckets: Buckets, capture: bool = True) -> None:
        """`model` is in evaluation mode. `buckets` may have shapes only if it supports the cache."""
        self._model, self._tokenizer, self._buckets = model, Tokenizer(settings), buckets
        self._device = next(model.parameters()).device
        self.graphs = StepGraphs(self._device, capture and bool(buckets.shapes))

    def generate(
        self, batches: Iterable[Sequence[Episode]], check_cancel: CancelCheck = never_cancel
    ) -> Iterator[list[Generated]]:
        """Each batch's answers.

        The tokens of an answer's cells depend on its size. So that a thread can prepare them while a GPU decodes,
        sizes are chosen two groups ahead. A CPU would gain nothing for the memory that this takes.
        """
        answers: dict[int, Generated] = {}
        with closing(prefetch(partial(tokenize_prompts, self._tokenizer, check_cancel), batches)) as prompts:
            groups = chain.from_iterable(self._choose_sizes(batch, check_cancel) for batch in prompts)
            for group, cells in (prefetch if self._buckets.shapes else map)(self._tokenize_cells, groups):
                answers.update(zip(group.rows, self._decode(group, cells, check_cancel), strict=True))
                rows = len(group.prompts.episodes)
                del group, cells  # Free the cache before the next is filled.
                if len(answers) == rows:
                    yield [answers.pop(row) for row in range(rows)]

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with torch.no_grad(), sdpa_kernel(KERNELS), autocast_for(self._model):
            yield

    def _choose_sizes(self, prompts: Prompts, check_cancel: CancelCheck) -> list[Group]:
        read, prompt = max(1, *prompts.encoder_lengths), max(prompts.decoder_lengths)
        tokens = to_device(prompts.sizes, self._device).int()

        def choose(size: int) -> tuple[Tensor, Tensor]:
            position = torch.full((1,), prompt + size, device=self._device)
            logits = cache.step(tokens[size], position, Shape(len(prompts.episodes), read, prompt + size + 1))
            return logits[:, COLOURS:].float().log_softmax(1).max(1)

        with self._inference():
            cache: Cache | Prefixes
            if supports_cache(self._model):
                cache = Cache.prefill(cast(Transformer, self._model), prompts)
            else:
                cache = Prefixes.prefill(self._model, prompts, check_cancel)
            height_scores, heights = choose(0)
            tokens[1, :, Column.SYMBOL] += heights
            width_scores, widths = choose(1)
        shapes = list(zip(*(torch.stack([heights, widths]) + 1).tolist(), strict=True))
        scores = (height_scores + width_scores).tolist()
        cells = [height * width for height, width in shapes]
        return [
            Group(prompts, cache, rows, [shapes[row] for row in rows], [scores[row] for row in rows])
            for rows in self._buckets.groups(cells, max(prompts.encoder_lengths), prompt + SIZE_TOKENS)
        ]

    def _tokenize_cells(self, group: Group) -> tuple[Group, BlankCells]:
        episodes = [group.prompts.episodes[row] for row in group.rows]
        return group, tokenize_cells(self._tokenizer, episodes, group.shapes)

    def _decode(self, group: Group, cells: BlankCells, check_cancel: CancelCheck) -> list[Generated]:
        counts = [height * width for height, width in group.shapes]
        start = max(group.prompts.decoder_lengths) + SIZE_TOKENS
        steps = step_shapes(counts, [group.prompts.encoder_lengths[row] for row in group.rows], start)
        whole = steps[0]._replace(decoder=steps[-1].decoder)
        with self._inference():
            if self._buckets.smallest(whole):
                state, *buffers = self._static
                state.load(cells, counts, start)
                cache, rows = group.cache, group.rows
                for bucket, same in groupby(steps, self._buckets.smallest):
                    assert bucket is not None
                    first, *others = same
                    cache = cache.select(rows[: first.rows], first._replace(decoder=first.decoder - 1), bucket, buffers)
                    rows = list(range(first.rows))
                    self.graphs.repeat(bucket, partial(state.step, cache, bucket), 1 + len(others), check_cancel)
            else:
                state = DecodeState(self._tokenizer, len(counts), sum(counts), self._device)
                state.load(cells, counts, start)
                cache = group.cache.select(group.rows, whole._replace(decoder=start), whole)
                for shape in steps:
                    state.step(cache, shape)
                    check_cancel()
            choices = state.choices(sum(counts))
        spans = pairwise(accumulate(counts, initial=0))
        return [
            _read_answer(group.prompts.episodes[row], shape, size_score, choices, slice(*span))
            for row, shape, size_score, span in zip(group.rows, group.shapes, group.size_scores, spans, strict=True)
        ]

    @cached_property
    def _static(self) -> tuple[DecodeState, KeyValueBuffer, KeyValueBuffer]:
        """All tensors that the graphs read and write. Every bucket is a view of them."""
        shapes, model = self._buckets.shapes, cast(Transformer, self._model)
        encoder, decoder = (max(shape.rows * shape[side] for shape in shapes) for side in (1, 2))
        state = DecodeState(self._tokenizer, max(shape.rows for shape in shapes), decoder, self._device)
        return state, KeyValueBuffer(model, encoder), KeyValueBuffer(model, decoder)


def _read_answer(
    episode: Episode, shape: tuple[int, int], size_score: float, choices: Choices, span: slice
) -> Generated:
    colours, margins = choices.colours[span], choices.margins[span]
    closest, changed = margins.argmin(), colours.copy()
    changed[closest] = choices.second_colours[span][closest]
    grid, runner_up = (episode.view.undo(cells.reshape(shape)) for cells in (colours, changed))
    return Generated(grid, size_score + float(choices.scores[span].sum()), runner_up, float(margins[closest]))
