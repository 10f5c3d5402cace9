"""Writing and scoring the answers of a model that writes all cells at once."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, chain, islice, pairwise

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
    local_attention,
    never_cancel,
    to_device,
)
from arcring.data.episodes import Episode
from arcring.data.loader import prefetch
from arcring.models.buckets import Buckets
from arcring.models.cache import Forward, inference
from arcring.models.family import Generated, Queries
from arcring.models.grid.answer import GridShape, with_blank_answer
from arcring.models.grid.tokenizer import SIZE_TOKENS, Tokenizer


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


class OneShotDecoder:
    captures = 0

    def __init__(self, forward: Forward, tokenizer: Tokenizer, device: torch.device, buckets: Buckets) -> None:
        self._forward, self._tokenizer, self._device, self._buckets = forward, tokenizer, device, buckets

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

    def generate(
        self, batches: Iterable[Sequence[Episode]], check_cancel: CancelCheck = never_cancel
    ) -> Iterator[list[Generated]]:
        """One call for the sizes of a batch's answers, and one for all their cells."""
        for episodes in batches:
            logits = self._logits([with_blank_answer(each, (1, 1)) for each in episodes], False, check_cancel)
            scores, sides = (each.view(-1, SIZE_TOKENS) for each in _likeliest_side(logits))
            shapes, size_scores = list(map(tuple, (sides + 1).tolist())), scores.sum(1).tolist()
            read, prompt = map(max, zip(*map(self._tokenizer.lengths, episodes), strict=True))
            answers: dict[int, Generated] = {}
            for rows in self._buckets.groups([height * width for height, width in shapes], read, prompt):
                group, their_shapes = [episodes[row] for row in rows], [shapes[row] for row in rows]
                logits = self._logits(list(map(with_blank_answer, group, their_shapes)), True, check_cancel)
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
