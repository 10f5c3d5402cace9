"""Episodes as text, and the tokens that an answer may have next. A stream's columns are the token and its position."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from arcring.config.prompt import PAD, PromptFormat
from arcring.data.augmentation import COLOURS
from arcring.data.batches import NO_TARGET, EpisodeTokens, Masks, Stream
from arcring.data.episodes import Episode
from arcring.tasks.task import Grid, Pair

NEW_ROW = COLOURS
"""The vocabulary starts with the colours and the token between rows."""
ARC_ANSWER_TOKENS, MOST_GROWTH = 30 * 31, 10
"""An answer may be as long as ARC's largest, or this many times the longest grid of its prompt. Under a large
--max-side, a model that misses the end would otherwise go on for thousands of tokens."""


def grid_tokens(grid: Grid) -> list[int]:
    return np.pad(grid, ((0, 0), (0, 1)), constant_values=NEW_ROW).ravel()[:-1].tolist()


def _length(grid: Grid) -> int:
    return grid.size + len(grid) - 1


def as_stream(tokens: Sequence[int], start: int = 0) -> Stream:
    return np.stack([np.array(tokens, np.int32), np.arange(start, start + len(tokens), dtype=np.int32)], axis=1)


class TextTokenizer:
    """A causal model reads the whole text, and has a loss on every output grid.

    An encoder-decoder's encoder reads the text up to the answer, and its decoder writes the answer. `positions` is the
    most tokens that the model can read.
    """

    def __init__(self, prompt: PromptFormat, masks: Masks, has_encoder: bool, positions: float, max_side: int) -> None:
        self.masks, self.has_encoder, self.positions, self.max_side = masks, has_encoder, positions, max_side
        self.vocabulary = prompt.vocabulary
        self._start, self._before_input, self._before_output, (self.end, self.pad) = (
            [self.vocabulary.index(text) for text in texts]
            for texts in (prompt.start, prompt.before_input, prompt.before_output, (prompt.after_output, PAD))
        )

    def _size(self, episode: Episode) -> int:
        """The tokens of the whole text, with the answer if there is one."""
        pairs = [*episode.context, (episode.query, episode.answer)]
        outputs = sum(_length(output) + 1 for _, output in pairs if output is not None)
        marks = len(self._start) + len(pairs) * len(self._before_input + self._before_output)
        return marks + outputs + sum(_length(given) for given, _ in pairs)

    def _shaped(self, episode: Episode) -> Episode:
        """An episode whose grids have their shapes under the view, which is quicker to make than the view."""
        episode = episode.resized()
        if episode.view.dihedral & 4:
            context = [Pair(given.T, None if output is None else output.T) for given, output in episode.context]
            answer = None if episode.answer is None else episode.answer.T
            episode = episode._replace(context=context, query=episode.query.T, answer=answer)
        return episode

    def context_that_fits(self, episode: Episode) -> int:
        shaped = self._shaped(episode)
        for pairs in range(len(episode.context), -1, -1):
            if self._size(shaped._replace(context=shaped.context[:pairs])) <= self.positions:
                return pairs
        return -1

    def answer_length(self, episode: Episode) -> int:
        answer = self._shaped(episode).answer
        return 0 if answer is None else _length(answer) + 1

    def lengths(self, episode: Episode) -> tuple[int, int]:
        """The last token of the text is never read."""
        size, answer = self._size(self._shaped(episode)), self.answer_length(episode)
        return (size - answer, answer) if self.has_encoder else (0, size - 1)

    def decoder_sequences(self, episode: Episode) -> tuple[int, ...]:
        return (self.lengths(episode)[1],)

    def text(self, episode: Episode) -> tuple[list[int], list[int], list[bool]]:
        """The encoder's tokens and the decoder's, and which of the latter belong to an output."""
        episode, tokens = episode.viewed(), list(self._start)
        is_output = [False] * len(tokens)
        for given, output in (*episode.context, (episode.query, episode.answer)):
            asked = [*self._before_input, *grid_tokens(given), *self._before_output]
            answered = [] if output is None else [*grid_tokens(output), self.end]
            tokens += asked + answered
            is_output += [False] * len(asked) + [True] * len(answered)
        if self.has_encoder:
            return tokens[: len(tokens) - len(answered)], [self.pad, *answered], [False] + [True] * len(answered)
        return [], tokens, is_output

    def packed(self, episodes: Sequence[Episode]) -> EpisodeTokens:
        parts = [EpisodeTokens(as_stream([]), as_stream([]), np.zeros(0, np.int32))]
        for encoder, decoder, is_output in map(self.text, episodes):
            targets = np.where(is_output[1:], decoder[1:], NO_TARGET).astype(np.int32)
            parts.append(EpisodeTokens(as_stream(encoder), as_stream(decoder[:-1]), targets))
        return EpisodeTokens(*map(np.concatenate, zip(*parts, strict=True)))


class TextAnswer:
    """One episode's `search.Answer`. It is a valid grid within the model's positions."""

    def __init__(self, tokenizer: TextTokenizer, episode: Episode) -> None:
        self._end, self._max_side, viewed = tokenizer.end, tokenizer.max_side, episode.viewed()
        encoder, self._prompt, _ = tokenizer.text(viewed)
        self.encoder, self.decoder = as_stream(encoder), as_stream(self._prompt[:-1])
        self._positions, grids = tokenizer.positions, [viewed.query, *chain(*viewed.context)]
        longest = max(_length(grid) for grid in grids if grid is not None)
        self._room = min(self._positions - len(self._prompt), max(ARC_ANSWER_TOKENS, MOST_GROWTH * longest))

    def tokens(self, grid: Grid) -> list[int]:
        return [*grid_tokens(grid), self._end]

    def grid(self, tokens: Sequence[int]) -> Grid:
        return np.array(tokens, np.uint8).reshape(-1, _row_length(tokens) or len(tokens))[:, :-1]

    def allowed(self, tokens: Sequence[int]) -> Sequence[int]:
        count, row = len(tokens), _row_length(tokens)
        if count and tokens[-1] == self._end:
            return ()
        if not count or (row and (count + 1) % row):
            return range(COLOURS)
        allowed = [self._end]
        if not row and count < self._max_side and count + 2 <= self._room:
            allowed += range(COLOURS)
        row = row or count + 1
        if count + 1 < row * self._max_side and count + 1 + row <= self._room:
            allowed.append(NEW_ROW)
        return allowed

    def shape(self, tokens: Sequence[int]) -> int:
        return _row_length(tokens)

    def row_above(self, tokens: Sequence[int]) -> Sequence[int]:
        return tokens[-(_row_length(tokens) or 1) :]

    def stream(self, tokens: Sequence[int], start: int) -> Stream:
        read = tokens[start - 1 :] if start else [self._prompt[-1], *tokens]
        stream = as_stream(read, len(self.decoder) + start)
        stream[:, 1] = np.minimum(stream[:, 1], self._positions - 1)  # Only a wrong guess goes further.
        return stream


def _row_length(tokens: Sequence[int]) -> int:
    """With the token that ends the row. It is 0 until the first row has ended."""
    return tokens.index(NEW_ROW) + 1 if NEW_ROW in tokens else 0
