"""Writing and scoring answers with a cache, several tokens in each call of the model.

Each episode's work is a generator. It yields the answer's tokens so far and the tokens that it expects next, and is
sent the log-probabilities after the former and after each of the latter. Yielding fewer tokens cuts the cache back.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from arcring.data.augmentation import COLOURS
from arcring.data.batches import CancelCheck, Masks, Stream, local_attention, never_cancel, to_device
from arcring.data.episodes import Episode
from arcring.models.buckets import Buckets, Shape
from arcring.models.cache import Cache, Forward, Prompts, inference
from arcring.models.family import Generated, Queries
from arcring.tasks.task import Grid

T = TypeVar("T")
Work = Generator[tuple[Sequence[int], Sequence[int]], list[list[float]], T]

MOST_GUESSES = 32
FREE_TOKENS = {"cpu": 96, "cuda": 512}
"""A call of the model on this many tokens takes little longer than one on a single token."""
RESCORED_TOKENS = 256
SPARE_ROOM = 128
"""Tokens by which a cache grows beyond what a step needs."""


class Answer(Protocol):
    """What a model family knows of the answer to one episode. Colour N is token N."""

    encoder: Stream
    decoder: Stream
    """The prompt, without the token after which the answer starts."""

    def tokens(self, grid: Grid) -> list[int]: ...

    def grid(self, tokens: Sequence[int]) -> Grid: ...

    def allowed(self, tokens: Sequence[int]) -> Sequence[int]:
        """The tokens that may come next. There are none once the answer is complete."""

    def guess(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        """At most `count` tokens that are likely to come next."""

    def stream(self, tokens: Sequence[int], start: int) -> Stream:
        """What the model reads in order to predict the tokens from number `start` to the one after `tokens`."""


def write_greedily(answer: Answer, episode: Episode) -> Work[Generated]:
    tokens: list[int] = []
    score, (margin, place, second) = 0.0, (np.inf, 0, 0)
    while answer.allowed(tokens):
        guesses = answer.guess(tokens, MOST_GUESSES)
        for scores, guess in zip((yield tokens, guesses), [*guesses, None], strict=False):
            allowed = sorted(answer.allowed(tokens), key=scores.__getitem__, reverse=True)
            if not allowed:
                break
            best, *others = allowed
            if best < COLOURS:
                rival = next(other for other in others if other < COLOURS)
                margin, place, second = min((margin, place, second), (scores[best] - scores[rival], len(tokens), rival))
            tokens, score = [*tokens, best], score + scores[best]
            if best != guess:
                break
    changed = [*tokens[:place], second, *tokens[place + 1 :]]
    grid, runner_up = (episode.view.undo(answer.grid(each)) for each in (tokens, changed))
    return Generated(grid, score, runner_up, float(margin))


def score_grids(answer: Answer, episode: Episode, grids: Sequence[Grid]) -> Work[list[float]]:
    """Candidates are taken in the order of their tokens, and the start that one shares with the last is read once."""
    candidates = [answer.tokens(episode.view.apply(grid)) for grid in grids]
    sums, scores, last = {}, [], []  # type: ignore[var-annotated]
    for tokens in sorted(candidates):
        differing = (place for place, pair in enumerate(zip(last, tokens, strict=False)) if pair[0] != pair[1])
        del scores[next(differing, len(last)) :]
        while (known := len(scores)) < len(tokens):
            found = yield tokens[:known], tokens[known:-1]
            scores += [each[token] for each, token in zip(found, tokens[known:], strict=False)]
        sums[tuple(tokens)], last = sum(scores), tokens
    return [sums[tuple(tokens)] for tokens in candidates]


class _Row(NamedTuple):
    number: int
    answer: Answer
    work: Work[Any]
    asked: list[Sequence[int]]
    """What `work` yielded last, or nothing once it is done."""


class SearchDecoder:
    captures = 0

    def __init__(
        self,
        forward: Forward,
        answer_to: Callable[[Episode], Answer],
        masks: Masks,
        device: torch.device,
        buckets: Buckets,
    ) -> None:
        self._forward, self._answer_to, self._masks, self._device = forward, answer_to, masks, device
        self._tokens = buckets.tokens

    def generate(
        self, batches: Iterable[Sequence[Episode]], check_cancel: CancelCheck = never_cancel
    ) -> Iterator[list[Generated]]:
        for episodes in batches:
            answers = list(map(self._answer_to, episodes))
            works = list(map(write_greedily, answers, episodes))
            yield self._run(answers, works, FREE_TOKENS[self._device.type], check_cancel)

    def log_probabilities(
        self, batches: Iterable[Queries], check_cancel: CancelCheck = never_cancel
    ) -> Iterator[list[list[float]]]:
        for queries in batches:
            answers = [self._answer_to(episode) for episode, _ in queries]
            works = [score_grids(answer, *query) for answer, query in zip(answers, queries, strict=True)]
            yield self._run(answers, works, RESCORED_TOKENS * len(queries), check_cancel)

    @inference()
    def _run(
        self, answers: Sequence[Answer], works: Sequence[Work[T]], width: int, check_cancel: CancelCheck
    ) -> list[T]:
        """The result of each work. A call of the model reads about `width` tokens, over all rows."""
        read, written = ([len(getattr(each, side)) for each in answers] for side in ("encoder", "decoder"))
        attention = local_attention(read, [[length] for length in written], self._masks, check_cancel)
        encoder, decoder = (
            np.concatenate([getattr(each, side) for each in answers]) for side in ("encoder", "decoder")
        )
        prompts, results, start = Prompts(encoder, read, decoder, written, attention), {}, max(written)

        def advance(row: _Row, scores: Any) -> None:
            try:
                row.asked[:] = row.work.send(scores)
            except StopIteration as stop:
                results[row.number], row.asked[:] = stop.value, []

        def finish(cache: Cache, rows: list[_Row]) -> None:
            """`rows` are those of `cache`. The cache is made anew when it is too short, or when many rows are done."""
            while active := [place for place, row in enumerate(rows) if row.asked]:
                check_cancel()
                asked = [row.asked or [(), ()] for row in rows]
                count = min(max(1, width // len(active)), 1 + max(len(guesses) for _, guesses in asked))
                starts = np.array([len(tokens) for tokens, _ in asked])
                shape = Shape(len(rows), max(1, *read), start + int(starts.max()) + count)
                if shape.decoder > cache.room or len(active) < 0.75 * len(rows):
                    larger = shape._replace(decoder=max(cache.room, shape.decoder + SPARE_ROOM))
                    fitting = max(1, self._tokens // (larger.encoder + larger.decoder))
                    *earlier, last = (active[first : first + fitting] for first in range(0, len(active), fitting))

                    def select(places: list[int]) -> tuple[Cache, list[_Row]]:
                        filled, room = shape._replace(decoder=cache.room), larger._replace(rows=len(places))  # noqa: B023
                        return cache.select(places, filled, room), [rows[place] for place in places]  # noqa: B023

                    for places in earlier:  # Answers that are longer than expected take turns.
                        finish(*select(places))
                    cache, rows = select(last)
                    continue
                tokens = np.zeros((len(rows), count, decoder.shape[1]), np.int32)
                for place in active:
                    known, guesses = asked[place]
                    stream = rows[place].answer.stream([*known, *guesses[: count - 1]], len(known))
                    tokens[place, : len(stream)] = stream
                slots = to_device(start + starts[:, None] + np.arange(count), self._device)
                logits = cache.step(to_device(tokens, self._device).flatten(0, 1), slots, shape)
                scores = logits.log_softmax(1).nan_to_num(-np.inf).view(len(rows), count, -1).tolist()
                for place in active:
                    advance(rows[place], scores[place])

        rows = [_Row(number, *pair, []) for number, pair in enumerate(zip(answers, works, strict=True))]
        for row in rows:
            advance(row, None)
        finish(Cache.prefill(self._forward, prompts, self._device)[0], rows)
        return [results[row.number] for row in rows]
