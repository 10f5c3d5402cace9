"""Running the searches of a batch together over one cache, with several tokens of each in a call of the model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from arcring.data.batches import CancelCheck, Masks, local_attention, never_cancel, to_device
from arcring.data.episodes import Episode
from arcring.data.loader import prefetch
from arcring.models.buckets import Buckets, Shape, StepGraphs, graph_width
from arcring.models.cache import Cache, Forward, KeyValueBuffer, Places, Prompts, inference
from arcring.models.family import Generated, Queries
from arcring.models.search import MOST_GUESSES, Answer, Work, score_grids, search

T = TypeVar("T")

MOST_TOKENS = 256
"""The most tokens of one row that a call of the model reads."""
ROOM_BEYOND_ANSWER = MOST_GUESSES + 2
"""A call at the end of the longest answer also stores its own token, its guesses and the fillers."""
SPARE_ROOM = 128
"""A cache grows by a quarter more than a step needs, and by at most this many tokens more."""


@dataclass
class _Row:
    answer: Answer
    work: Work[Any]
    asked: tuple[Sequence[int], Sequence[int]] | None = None
    """What `work` yielded last. It is None once there is a result."""
    result: Any = None

    def advance(self, scores: Any) -> None:
        try:
            self.asked = self.work.send(scores)
        except StopIteration as stop:
            self.asked, self.result = None, stop.value


class SearchDecoder:
    """The `Decoder` of every model that writes token by token.

    `splits` cut the vocabulary into kinds of tokens. A search takes a separate softmax over each kind.
    """

    def __init__(
        self,
        forward: Forward,
        answers_to: Callable[[Sequence[Episode]], Sequence[Answer]],
        masks: Masks,
        device: torch.device,
        buckets: Buckets,
        threshold: float | None,
        splits: Sequence[int] = (),
    ) -> None:
        self._forward, self.answers_to, self._masks, self._device = forward, answers_to, masks, device
        self._buckets, self._threshold, self._splits = buckets, threshold, splits
        self.graphs, self.guesses_ahead = StepGraphs(device, capture=bool(buckets.shapes)), True
        self._buffers: list[KeyValueBuffer] = []
        self.calls = 0
        """How often it has called the model."""

    @property
    def captures(self) -> int:
        return self.graphs.captures

    def generate(
        self, batches: Iterable[Sequence[Episode]], check_cancel: CancelCheck = never_cancel
    ) -> Iterator[list[Generated]]:
        work = partial(search, threshold=self._threshold, guesses_ahead=self.guesses_ahead)
        jobs = ([(episode, work) for episode in episodes] for episodes in batches)
        return self._run(jobs, self._splits, self._buckets, check_cancel)

    def log_probabilities(
        self, batches: Iterable[Queries], check_cancel: CancelCheck = never_cancel
    ) -> Iterator[list[list[float]]]:
        jobs = ([(episode, partial(score_grids, grids=grids)) for episode, grids in queries] for queries in batches)
        return self._run(jobs, (), Buckets(self._buckets.tokens), check_cancel)

    def _run(
        self,
        batches: Iterable[Sequence[tuple[Episode, Callable[[Answer, Episode], Work[T]]]]],
        splits: Sequence[int],
        buckets: Buckets,
        check_cancel: CancelCheck,
    ) -> Iterator[list[T]]:
        def prepare(jobs: Sequence[tuple[Episode, Callable[[Answer, Episode], Work[T]]]]) -> tuple[list[_Row], Prompts]:
            answers = self.answers_to([episode for episode, _ in jobs])
            rows = [_Row(each, work(each, episode)) for each, (episode, work) in zip(answers, jobs, strict=True)]
            for row in rows:
                row.advance(None)
            encoder, decoder = [each.encoder for each in answers], [each.decoder for each in answers]
            read, written = list(map(len, encoder)), list(map(len, decoder))
            attention = local_attention(read, [[length] for length in written], self._masks, check_cancel)
            return rows, Prompts(np.concatenate(encoder), read, np.concatenate(decoder), written, attention)

        with closing(prefetch(prepare, batches)) as prepared:
            for rows, prompts in prepared:
                self._finish(rows, prompts, splits, buckets, check_cancel)
                yield [row.result for row in rows]

    @inference()
    def _finish(
        self, rows: list[_Row], prompts: Prompts, splits: Sequence[int], buckets: Buckets, check_cancel: CancelCheck
    ) -> None:
        """A cache is made anew when it is too short, or when many of its rows are done."""
        start, first_call = max(prompts.decoder_lengths), max(map(_reach, rows))
        waiting = [(Cache.prefill(self._forward, prompts, first_call + 1, self._device), rows)]
        self.calls += 1
        while waiting:
            (cache, rows), bucket, reach = waiting.pop(), None, 0
            while active := [place for place, row in enumerate(rows) if row.asked]:
                check_cancel()
                read = max(len(rows[place].answer.encoder) for place in active)
                reach = max(reach, *map(_reach, rows))
                needed = Shape(len(active), max(1, read), start + reach + 1)  # The last position takes the fillers.
                best = buckets.smallest(needed)
                is_tight = len(active) >= 0.75 * len(rows) and needed.decoder <= cache.room
                if best != bucket or not (best or is_tight):
                    filled = needed._replace(decoder=min(cache.room, needed.decoder))
                    if len(active) > (fitting := buckets.capacity(needed.encoder, needed.decoder)):
                        # The answers are longer than expected, so the rows take turns.
                        for part in (active[first : first + fitting] for first in range(0, len(active), fitting)):
                            shape = needed._replace(rows=len(part))
                            waiting.append((cache.select(part, filled, shape), [rows[place] for place in part]))
                        break
                    grown = needed._replace(decoder=needed.decoder + min(needed.decoder // 4, SPARE_ROOM))
                    cache = cache.select(active, filled, best or grown, self._static_buffers(cache) if best else ())
                    rows, bucket = [rows[place] for place in active], best
                self._step(cache, rows, start, bucket or needed._replace(rows=len(rows)), bool(bucket), splits)

    def _step(
        self, cache: Cache, rows: list[_Row], start: int, shape: Shape, is_bucket: bool, splits: Sequence[int]
    ) -> None:
        """One call of the model. In a bucket every row has as many tokens, so that a CUDA graph can make the call."""
        self.calls += 1
        width = graph_width(shape) if is_bucket else MOST_TOKENS
        starts, counts, streams = np.full(shape.rows, start), np.zeros(shape.rows, np.int64), []
        for place, row in enumerate(rows):
            if row.asked:
                known, guesses = row.asked
                streams.append(row.answer.stream([*known, *guesses[: width - 1]], len(known)))
                starts[place], counts[place] = start + len(known), len(streams[-1])
        tokens, is_real = (
            np.concatenate(streams, dtype=np.int32),
            np.arange(width if is_bucket else counts.max()) < counts[:, None],
        )
        slots = np.minimum(starts[:, None] + np.arange(is_real.shape[1]), shape.decoder - 1)
        if is_bucket:
            tokens = tokens[(is_real.cumsum() - 1).clip(0)]
        own_rows, columns = np.nonzero(is_real | is_bucket)
        inputs = [to_device(each, self._device) for each in (tokens, own_rows, columns, slots)]

        def call(tokens: Tensor, *places: Tensor) -> Tensor:
            parts = cache.step(tokens, Places(*places), shape).tensor_split(list(splits), 1)
            return torch.cat([part.log_softmax(1) for part in parts], 1).nan_to_num(-np.inf)

        scores = (self.graphs.run(shape, call, inputs) if is_bucket else call(*inputs)).cpu().numpy()
        scores, ends = scores[is_real.ravel()] if is_bucket else scores, counts.cumsum().tolist()
        for row, end, count in zip(rows, ends, counts.tolist(), strict=False):
            if count:
                row.advance(scores[end - count : end])

    def _static_buffers(self, like: Cache) -> list[KeyValueBuffer]:
        """The memory that the graphs read and write. Every bucket is a view of it."""
        if not self._buffers:
            encoder, decoder = (max(shape.rows * shape[side] for shape in self._buckets.shapes) for side in (1, 2))
            self._buffers = [KeyValueBuffer(like.encoder, encoder), KeyValueBuffer(like.decoder, decoder)]
        return self._buffers


def _reach(row: _Row) -> int:
    """How many of the answer's tokens the cache must hold for the row's next call."""
    return len(row.asked[0]) + min(MOST_TOKENS, 1 + len(row.asked[1])) if row.asked else 0
