"""The teacher-forced log-probability of given answers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from arcring.data.batches import Attention
from arcring.data.episodes import Episode
from arcring.data.loader import prefetch
from arcring.data.tokenizer import NO_TARGET, EpisodeTokens, Tokenizer
from arcring.inference.packed import CancelCheck, never_cancel, packed_attention, to_device
from arcring.model.building import run_model
from arcring.tasks.task import Grid

Queries = Sequence[tuple[Episode, Sequence[Grid]]]
"""Episodes, each with the grids to score as its answer."""


class RescoringBatch(NamedTuple):
    tokens: EpisodeTokens
    attention: Attention
    lengths: list[list[int]]
    """The decoder tokens of each episode's grids."""


def log_probabilities(
    model: nn.Module, tokenizer: Tokenizer, batches: Iterable[Queries], check_cancel: CancelCheck = never_cancel
) -> Iterator[list[list[float]]]:
    """For each batch and episode, that of each grid. The encoder reads an episode once for all its grids."""
    with closing(prefetch(partial(_tokenize, tokenizer, check_cancel), batches)) as prepared:
        for batch in prepared:
            sums = iter(_summed_scores(model, batch))
            yield [list(islice(sums, len(group))) for group in batch.lengths]


def _tokenize(tokenizer: Tokenizer, check_cancel: CancelCheck, queries: Queries) -> RescoringBatch:
    episodes, is_first = [], []
    for episode, grids in queries:
        for number, grid in enumerate(grids):
            answered = episode._replace(context=(), slots=()) if number else episode
            episodes.append(answered._replace(answer=grid).viewed())
            is_first.append(number == 0)
    read, written = np.array([each.lengths(tokenizer.model) for each in episodes], np.int64).reshape(-1, 2).T
    tokens = tokenizer.packed(episodes)
    first, rest = np.array(is_first, bool), iter(written.tolist())
    lengths = [list(islice(rest, len(grids))) for _, grids in queries]
    readers = [sum(group) for group in lengths if group]
    attention = packed_attention(read[first].tolist(), written.tolist(), check_cancel, readers)
    return RescoringBatch(tokens._replace(encoder=tokens.encoder[first.repeat(read)]), attention, lengths)


@torch.no_grad()
def _summed_scores(model: nn.Module, batch: RescoringBatch) -> list[float]:
    if not any(batch.lengths):
        return []
    encoder, decoder, targets = (to_device(each, next(model.parameters()).device) for each in batch.tokens)
    logits = run_model(model, encoder.int(), decoder.int(), batch.attention)
    losses = F.cross_entropy(logits, targets.long(), ignore_index=NO_TARGET, reduction="none").cpu().double().numpy()
    starts = np.cumsum([0, *(length for group in batch.lengths for length in group)])[:-1]
    return (-np.add.reduceat(losses, starts)).tolist()
