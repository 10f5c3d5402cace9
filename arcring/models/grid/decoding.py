"""Writing answers for many episodes at once. Only sizes can stand first and only colours after, so all are valid."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, chain, groupby, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from arcring.data.augmentation import COLOURS
from arcring.data.batches import (
    NO_TARGET,
    Attention,
    CancelCheck,
    EpisodeTokens,
    Stream,
    local_attention,
    never_cancel,
    to_device,
)
from arcring.data.episodes import Episode
from arcring.data.loader import prefetch
from arcring.models.buckets import Buckets, Shape, StepGraphs, step_shapes
from arcring.models.cache import Cache, Forward, KeyValueBuffer, Prompts, inference
from arcring.models.family import Generated, Queries
from arcring.models.grid.features import OUTPUT_NEIGHBOURS
from arcring.models.grid.tokenizer import COLUMN, ROW, SIZE_TOKENS, Column, Tokenizer

GridShape = tuple[int, int]

NO_CELL = -1
# The answers' cells lie end to end after two spare ones. Finished rows write to the first. The second stands for
# NO_CELL, and keeps colour 0.
SCRATCH = 0
FIRST = 1 - NO_CELL


def _with_blank_answer(episode: Episode, shape: GridShape) -> Episode:
    return episode.viewed()._replace(answer=np.zeros(shape, np.uint8))


def _likeliest_side(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-probability, and the side less one."""
    return logits[:, COLOURS:].float().log_softmax(1).max(1)


def _read_answers(
    episodes: Sequence[Episode], shapes: Sequence[GridShape], size_scores: Sequence[float], scores: Tensor
) -> list[Generated]:
    """`scores` has the log-probability of each colour, for all the answers' cells. This waits for the device."""
    best, colours = scores.max(1)
    second, second_colours = scores.scatter(1, colours[:, None], -torch.inf).max(1)
    table = torch.stack([colours.float(), second_colours.float(), best, best - second]).cpu().numpy()
    spans, answers = pairwise(accumulate((height * width for height, width in shapes), initial=0)), []
    for episode, shape, size_score, (start, stop) in zip(episodes, shapes, size_scores, spans, strict=True):
        cells, second_cells, cell_scores, margins = table[:, start:stop]
        closest, changed = margins.argmin(), cells.copy()
        changed[closest] = second_cells[closest]
        grid, runner_up = (episode.view.undo(each.astype(np.uint8).reshape(shape)) for each in (cells, changed))
        answers.append(Generated(grid, size_score + float(cell_scores.sum()), runner_up, float(margins[closest])))
    return answers


class GridDecoder:
    """What both ways to write share."""

    def __init__(self, forward: Forward, tokenizer: Tokenizer, device: torch.device, buckets: Buckets) -> None:
        self._forward, self._tokenizer, self._device, self._buckets = forward, tokenizer, device, buckets
        self.graphs = StepGraphs(device, capture=bool(buckets.shapes))
        self._static: tuple[DecodeState, list[KeyValueBuffer]] | None = None

    @property
    def captures(self) -> int:
        return self.graphs.captures

    def log_probabilities(
        self, batches: Iterable[Queries], check_cancel: CancelCheck = never_cancel
    ) -> Iterator[list[list[float]]]:
        """The encoder reads an episode once for all its grids."""
        with closing(prefetch(partial(self._tokenize_queries, check_cancel), batches)) as prepared:
            for tokens, attention, lengths in prepared:
                sums = iter(self._summed_scores(tokens, attention, list(chain(*lengths))))
                yield [list(islice(sums, len(group))) for group in lengths]

    def _tokenize_queries(
        self, check_cancel: CancelCheck, queries: Queries
    ) -> tuple[EpisodeTokens, Attention, list[list[int]]]:
        """The last result has the decoder tokens of each episode's grids."""
        tokenizer, episodes, is_first = self._tokenizer, [], []
        for episode, grids in queries:
            for number, grid in enumerate(grids):
                answered = episode._replace(context=(), slots=()) if number else episode
                episodes.append(answered._replace(answer=grid).viewed())
                is_first.append(number == 0)
        read = np.array([tokenizer.lengths(each)[0] for each in episodes], np.int64)
        tokens, first = tokenizer.packed(episodes), np.array(is_first, bool)
        rest = map(tokenizer.decoder_sequences, episodes)
        sequences = [list(islice(rest, len(grids))) for _, grids in queries]
        readers = [list(chain(*group)) for group in sequences if group]
        attention = local_attention(read[first].tolist(), readers, tokenizer.masks, check_cancel)
        lengths = [list(map(sum, group)) for group in sequences]
        return tokens._replace(encoder=tokens.encoder[first.repeat(read)]), attention, lengths

    @inference()
    def _summed_scores(self, tokens: EpisodeTokens, attention: Attention, lengths: list[int]) -> list[float]:
        if not lengths:
            return []
        encoder, decoder, targets = (to_device(each, self._device) for each in tokens)
        logits = self._forward(encoder.int(), decoder.int(), attention)[-1]
        losses = F.cross_entropy(logits, targets.long(), ignore_index=NO_TARGET, reduction="none")
        return (-np.add.reduceat(losses.cpu().double().numpy(), np.cumsum([0, *lengths[:-1]]))).tolist()


class OneShotDecoder(GridDecoder):
    """One call for the sizes of a batch's answers, and one for all their cells."""

    def generate(
        self, batches: Iterable[Sequence[Episode]], check_cancel: CancelCheck = never_cancel
    ) -> Iterator[list[Generated]]:
        for episodes in batches:
            logits = self._logits([_with_blank_answer(each, (1, 1)) for each in episodes], False, check_cancel)
            scores, sides = (each.view(-1, SIZE_TOKENS) for each in _likeliest_side(logits))
            shapes, size_scores = list(map(tuple, (sides + 1).tolist())), scores.sum(1).tolist()
            read, prompt = map(max, zip(*map(self._tokenizer.lengths, episodes), strict=True))
            answers: dict[int, Generated] = {}
            for rows in self._buckets.groups([height * width for height, width in shapes], read, prompt):
                group, their_shapes = [episodes[row] for row in rows], [shapes[row] for row in rows]
                logits = self._logits(list(map(_with_blank_answer, group, their_shapes)), True, check_cancel)
                scores = logits[:, :COLOURS].log_softmax(1)
                found = _read_answers(group, their_shapes, [size_scores[row] for row in rows], scores)
                answers.update(zip(rows, found, strict=True))
            yield [answers[row] for row in range(len(episodes))]

    @inference()
    def _logits(self, episodes: Sequence[Episode], of_cells: bool, check_cancel: CancelCheck) -> Tensor:
        """Those of the sizes or those of the cells. Only that one of the decoder's two sequences is run."""
        encoder, decoder, targets = self._tokenizer.packed(episodes)
        lengths = np.array([self._tokenizer.decoder_sequences(each) for each in episodes])
        wanted = np.tile([not of_cells, of_cells], len(episodes)).repeat(lengths.ravel())
        read = [self._tokenizer.lengths(each)[0] for each in episodes]
        attention = local_attention(read, lengths[:, [int(of_cells)]].tolist(), self._tokenizer.masks, check_cancel)
        streams = [to_device(stream, self._device).int() for stream in (encoder, decoder[wanted])]
        logits = self._forward(streams[0], streams[1], attention)[-1]
        return logits[to_device(np.flatnonzero(targets[wanted] >= 0), self._device)]


class BlankCells(NamedTuple):
    """The tokens of answers whose cells all have colour 0, packed.

    Adding the colours of the cells `sources` to the `colour_columns` of a token gives that of any other answer.
    """

    tokens: Stream
    sources: np.ndarray  # (cells, colour columns), with NO_CELL beyond a grid's edge


def tokenize_cells(tokenizer: Tokenizer, episodes: Sequence[Episode], shapes: Sequence[GridShape]) -> BlankCells:
    """`shapes` are those of the answers under their views."""
    blanks = [
        _with_blank_answer(episode._replace(context=(), slots=()), shape)
        for episode, shape in zip(episodes, shapes, strict=True)
    ]
    decoder = tokenizer.packed(blanks).decoder
    tokens = decoder[decoder[:, Column.ROLE] == decoder[-1, Column.ROLE]]
    heights, widths = np.array(shapes).T
    cell, width = np.arange(len(tokens)), widths.repeat(heights * widths)
    row, column = tokens[:, ROW], tokens[:, COLUMN]
    sources = [np.where((row > 0) | (column > 0), cell - 1, NO_CELL)]
    for down, right in OUTPUT_NEIGHBOURS if tokenizer.model.neighbours else ():
        inside = (row + down >= 0) & (column + right >= 0) & (column + right < width)
        sources.append(np.where(inside, cell + down * width + right, NO_CELL))
    return BlankCells(tokens, np.stack(sources, axis=1))


def colour_columns(tokenizer: Tokenizer) -> list[int]:
    """The columns that hold the colour of an earlier cell of the answer: the one before, and its neighbours."""
    return [int(Column.SYMBOL), *(column for name, column in tokenizer.columns.items() if name.startswith("output_"))]


class DecodeState:
    """Answers of known shapes, as they are written on the device. A step never waits for the device."""

    def __init__(self, tokenizer: Tokenizer, rows: int, cells: int, device: torch.device) -> None:
        """Room for so many rows and cells in all. The tensors only ever change in place."""
        self._columns = to_device(np.array(colour_columns(tokenizer)), device)
        self._blanks = torch.zeros(FIRST + cells, len(tokenizer.offsets), dtype=torch.int32, device=device)
        self._sources = torch.zeros(FIRST + cells, len(self._columns), dtype=torch.int64, device=device)
        self._colours = torch.zeros(FIRST + cells, dtype=torch.int32, device=device)
        self._scores = torch.zeros(FIRST + cells, COLOURS, device=device)
        self._next, self._ends = torch.zeros(2, rows, dtype=torch.int64, device=device)
        self._position = torch.zeros(1, 1, dtype=torch.int64, device=device)

    def load(self, cells: BlankCells, counts: Sequence[int], position: int) -> None:
        """Begin answers with so many cells each, whose first stands at `position` of the cache."""
        device, edges = self._position.device, to_device(np.cumsum([FIRST, *counts]), self._position.device)
        self._blanks[FIRST : FIRST + len(cells.tokens)] = to_device(cells.tokens, device)
        self._sources[FIRST : FIRST + len(cells.tokens)] = to_device(cells.sources, device) + FIRST
        self._blanks[SCRATCH], self._sources[SCRATCH] = self._blanks[FIRST], self._sources[FIRST]
        self._next[: len(counts)] = edges[:-1]
        self._ends.zero_()[: len(counts)] = edges[1:]
        self._position.fill_(position)

    def step(self, cache: Cache, shape: Shape) -> None:
        """Write the next cell of the first rows."""
        following = self._next[: shape.rows]
        cells = following * (following < self._ends[: shape.rows])  # Or else SCRATCH.
        logits = cache.step(self._tokens(cells), self._position, shape)
        scores = logits[:, :COLOURS].float().log_softmax(1)
        self._scores.index_copy_(0, cells, scores)
        self._colours.index_copy_(0, cells, scores.argmax(1).int())
        following += 1
        self._position += 1

    def _tokens(self, cells: Tensor) -> Tensor:
        earlier = self._colours.take(self._sources.index_select(0, cells))
        return self._blanks.index_select(0, cells).index_add_(1, self._columns, earlier)

    def scores(self, cells: int) -> Tensor:
        return self._scores[FIRST : FIRST + cells]


class Group(NamedTuple):
    """Rows of a batch whose sizes are chosen, and whose answers fit one cache. The longest answers come first."""

    episodes: Sequence[Episode]
    """Those of the whole batch."""
    prompts: Prompts
    cache: Cache
    rows: list[int]
    shapes: list[GridShape]
    size_scores: list[float]


class GreedyDecoder(GridDecoder):
    """Token by token, with a cache."""

    def generate(
        self, batches: Iterable[Sequence[Episode]], check_cancel: CancelCheck = never_cancel
    ) -> Iterator[list[Generated]]:
        """The tokens of an answer's cells depend on its size. So that a thread can prepare them while a GPU decodes,
        sizes are chosen two groups ahead. A CPU would gain nothing for the memory that this takes.
        """
        answers: dict[int, Generated] = {}
        with closing(prefetch(partial(self._tokenize_prompts, check_cancel), batches)) as prepared:
            groups = chain.from_iterable(self._choose_sizes(*batch) for batch in prepared)
            for group, cells in (prefetch if self._buckets.shapes else map)(self._tokenize_cells, groups):
                answers.update(zip(group.rows, self._decode(group, cells, check_cancel), strict=True))
                rows = len(group.episodes)
                del group, cells  # Free the cache before the next is filled.
                if len(answers) == rows:
                    yield [answers.pop(row) for row in range(rows)]

    def _tokenize_prompts(
        self, check_cancel: CancelCheck, episodes: Sequence[Episode]
    ) -> tuple[Sequence[Episode], Prompts, Stream]:
        """The prompts end by asking for the height. The last result asks for the width, after a height of 1."""
        blanks = [_with_blank_answer(episode, (1, 1)) for episode in episodes]
        read, written = np.array([self._tokenizer.lengths(each) for each in blanks]).T
        encoder, decoder, _ = self._tokenizer.packed(blanks)
        widths, lengths = written.cumsum() - 2, written - 2  # The width token and the one cell come last.
        attention = local_attention(read.tolist(), lengths[:, None].tolist(), self._tokenizer.masks, check_cancel)
        prompts = np.delete(decoder, np.concatenate([widths, widths + 1]), axis=0)
        return episodes, Prompts(encoder, read.tolist(), prompts, lengths.tolist(), attention), decoder[widths]

    @inference()
    def _choose_sizes(self, episodes: Sequence[Episode], prompts: Prompts, width_tokens: Stream) -> list[Group]:
        read, prompt = max(prompts.encoder_lengths), max(prompts.decoder_lengths)
        cache, logits = self._prefill(prompts)
        height_scores, heights = _likeliest_side(logits)
        tokens, position = to_device(width_tokens, self._device).int(), torch.full((1, 1), prompt, device=self._device)
        tokens[:, Column.SYMBOL] += heights
        width_scores, widths = _likeliest_side(cache.step(tokens, position, Shape(len(tokens), read or 1, prompt + 1)))
        shapes = list(zip(*(torch.stack([heights, widths]) + 1).tolist(), strict=True))
        scores = (height_scores + width_scores).tolist()
        return [
            Group(episodes, prompts, cache, rows, [shapes[row] for row in rows], [scores[row] for row in rows])
            for rows in self._buckets.groups([height * width for height, width in shapes], read, prompt + 1)
        ]

    def _prefill(self, prompts: Prompts) -> tuple[Cache, Tensor]:
        cache, logits = Cache.prefill(self._forward, prompts, self._device)
        return cache, logits[to_device(np.cumsum(prompts.decoder_lengths) - 1, self._device)]

    def _tokenize_cells(self, group: Group) -> tuple[Group, BlankCells]:
        return group, tokenize_cells(self._tokenizer, [group.episodes[row] for row in group.rows], group.shapes)

    @inference()
    def _decode(self, group: Group, cells: BlankCells, check_cancel: CancelCheck) -> list[Generated]:
        counts, start = [height * width for height, width in group.shapes], max(group.prompts.decoder_lengths) + 1
        steps = step_shapes(counts, [group.prompts.encoder_lengths[row] for row in group.rows], start)
        whole = steps[0]._replace(decoder=steps[-1].decoder)
        if self._buckets.smallest(whole):
            state, buffers = self._static = self._static or self._allocate(group.cache)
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
        episodes = [group.episodes[row] for row in group.rows]
        return _read_answers(episodes, group.shapes, group.size_scores, state.scores(sum(counts)))

    def _allocate(self, like: Cache) -> tuple[DecodeState, list[KeyValueBuffer]]:
        """All tensors that the graphs read and write. Every bucket is a view of them."""
        shapes = self._buckets.shapes
        encoder, decoder = (max(shape.rows * shape[side] for shape in shapes) for side in (1, 2))
        state = DecodeState(self._tokenizer, max(shape.rows for shape in shapes), decoder, self._device)
        return state, [KeyValueBuffer(like.encoder, encoder), KeyValueBuffer(like.decoder, decoder)]
