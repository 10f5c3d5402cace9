"""Searching for answers and scoring them, for any model that writes token by token. Nothing here runs a model.

Each episode's work is a generator. It yields the answer's tokens so far and the tokens that it expects next, and is
sent the log-probabilities after the former and after each of the latter. Yielding fewer tokens cuts the cache back.
"""

import math
from collections.abc import Generator, Sequence
from itertools import compress
from operator import ne
from typing import Protocol, TypeVar

import numpy as np

from arcring.data.augmentation import COLOURS
from arcring.data.batches import Stream
from arcring.data.episodes import Episode
from arcring.models.family import Generated
from arcring.tasks.task import Grid

T = TypeVar("T")
Work = Generator[tuple[Sequence[int], Sequence[int]], np.ndarray, T]

MOST_GUESSES = 31
RECENT_WEIGHTS = [0.3 * 0.7**age for age in range(10)]
"""Mistakes come in bursts, so a source of guesses is judged by its last few tokens."""
QUERY_DOUBT, ABOVE_DOUBT = 0.06, 0.09
"""These two sources are expected to make this share of mistakes more than another view's answer."""
LEAST_DOUBT = 0.015
CALL_COST = 12
"""A call of the model costs each row about as much as this many further tokens in the call would."""


class Answer(Protocol):
    """What a model family knows of the answer to one episode. Colour N is token N."""

    encoder: Stream
    decoder: Stream
    """The prompt, without the token after which the answer starts."""

    def tokens(self, grid: Grid) -> list[int]: ...

    def grid(self, tokens: Sequence[int]) -> Grid: ...

    def allowed(self, tokens: Sequence[int]) -> Sequence[int]:
        """The tokens that may come next. There are none once the answer is complete."""

    def shape(self, tokens: Sequence[int]) -> object:
        """What these first tokens have settled of the grid's shape."""

    def row_above(self, tokens: Sequence[int]) -> Sequence[int]:
        """The last tokens, as many as a row has. In the first row it is the last cell."""

    def stream(self, tokens: Sequence[int], start: int) -> Stream:
        """What the model reads in order to predict the tokens from number `start` to the one after `tokens`."""


def likely_grids(episode: Episode) -> list[Grid]:
    """Under the episode's view: other views' answers, and then the query, or an output if the task changes shapes."""
    others = [pair.output for pair in episode.context if pair.output is not None]
    keeps_shape = all(pair.output is None or pair.output.shape == pair.input.shape for pair in episode.context)
    return [episode.view.apply(grid) for grid in (*episode.hints, episode.query if keeps_shape else others[-1])]


def guess(answer: Answer, tokens: Sequence[int], sources: Sequence[Sequence[int]]) -> Sequence[int]:
    """The next tokens of the whole answer that has lately agreed best with `tokens`, or else those of the row above.

    The last of `sources` comes from the prompt, and is trusted less than the answers before it.
    """
    count, shape, recent = len(tokens), answer.shape(tokens), tokens[: -len(RECENT_WEIGHTS) - 1 : -1]

    def mistakes(earlier: Sequence[int]) -> float:
        return sum(compress(RECENT_WEIGHTS, map(ne, recent, reversed(earlier))))

    options = [
        (mistakes(source[:count]) + QUERY_DOUBT * (source is sources[-1]), source[count:-1])
        for source in sources
        if len(source) > count and answer.shape(source[:count]) == shape
    ]
    if above := answer.row_above(tokens):
        options.append((mistakes(tokens[: -len(above)]) + ABOVE_DOUBT, [*above] * -(-MOST_GUESSES // len(above))))
    rate, guesses = min(options, key=lambda option: option[0], default=(1, ()))
    rate = min(1, rate + LEAST_DOUBT)
    # At this rate of mistakes, this length costs least for each accepted token.
    return guesses[: min(MOST_GUESSES, round(math.sqrt(2 * CALL_COST * (1 - rate) / rate)))]


def search(answer: Answer, episode: Episode, threshold: float | None, guesses_ahead: bool = True) -> Work[Generated]:
    """The greedy answer, and depth first every other one whose probability is over `threshold`.

    A further token can only lower the probability, so a branch ends as soon as it falls to the threshold.
    """
    least = math.inf if threshold is None else math.log(threshold)
    sources = [answer.tokens(grid) for grid in likely_grids(episode)]
    found: list[tuple[list[int], float]] = []
    branches: list[tuple[list[int], float]] = [([], 0.0)]
    closest: tuple[float, int, int] | None = None  # The greedy answer's least margin, its place and its second colour.
    while branches:
        tokens, score = branches.pop()
        while (allowed := answer.allowed(tokens)) and (score > least or not found):
            guesses = guess(answer, tokens, sources) if guesses_ahead else ()
            for row, guessed in zip((yield tokens, guesses), [*guesses, None], strict=False):
                scores = row.tolist()
                best, *others = sorted(allowed, key=scores.__getitem__, reverse=True)
                if others and score + scores[others[0]] > least:
                    branches += [([*tokens, n], score + scores[n]) for n in others if score + scores[n] > least]
                if best < COLOURS and not found:
                    rival = next(other for other in others if other < COLOURS)
                    if closest is None or scores[best] - scores[rival] < closest[0]:
                        closest = scores[best] - scores[rival], len(tokens), rival
                tokens.append(best)
                score += scores[best]
                if best != guessed or (found and score <= least) or not (allowed := answer.allowed(tokens)):
                    break
        if score > least or not found:
            found.append((tokens, score))
            sources = [tokens, *sources] if len(found) == 1 else sources

    def as_grid(tokens: Sequence[int]) -> Grid | None:
        return episode.view.undo(answer.grid(tokens))

    assert closest is not None
    ((tokens, score), *rest), (margin, place, second) = found, closest
    runner_up = as_grid([*tokens[:place], second, *tokens[place + 1 :]])
    return Generated(as_grid(tokens), score, runner_up, margin, [(as_grid(each), value) for each, value in rest])


def score_grids(answer: Answer, episode: Episode, grids: Sequence[Grid]) -> Work[list[float]]:
    """Candidates are taken in the order of their tokens, and the start that one shares with the last is read once."""
    candidates = [answer.tokens(episode.view.apply(grid)) for grid in grids]
    sums, scores, last = {}, [], []  # type: ignore[var-annotated]
    for tokens in sorted(candidates):
        differing = (place for place, pair in enumerate(zip(last, tokens, strict=False)) if pair[0] != pair[1])
        del scores[next(differing, len(last)) :]
        while (known := len(scores)) < len(tokens):
            found = yield tokens[:known], tokens[known:-1]
            scores += found[np.arange(len(found)), tokens[known : known + len(found)]].tolist()
        sums[tuple(tokens)], last = sum(scores), tokens
    return [sums[tuple(tokens)] for tokens in candidates]
