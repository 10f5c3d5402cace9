"""The teacher-forced log-probability of given answers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from arcring.data.batches import (
    NO_TARGET,
    Attention,
    CancelCheck,
    EpisodeTokenizer,
    EpisodeTokens,
    local_attention,
    never_cancel,
    to_device,
)
from arcring.data.episodes import Episode
from arcring.data.loader import prefetch
from arcring.models.family import Family
from arcring.tasks.task import Grid

Queries = Sequence[tuple[Episode, Sequence[Grid]]]
"""Episodes, each with the grids to score as its answer."""


class RescoringBatch(NamedTuple):
    tokens: EpisodeTokens
    attention: Attention
    lengths: list[list[int]]
    """The decoder tokens of each episode's grids."""


def log_probabilities(
    family: Family, model: nn.Module, batches: Iterable[Queries], check_cancel: CancelCheck = never_cancel
) -> Iterator[list[list[float]]]:
    """For each batch and episode, that of each grid. The encoder reads an episode once for all its grids."""
    with closing(prefetch(partial(_tokenize, family.tokenizer, check_cancel), batches)) as prepared:
        for batch in prepared:
            sums = iter(_summed_scores(family, model, batch))
            yield [list(islice(sums, len(group))) for group in batch.lengths]


def _tokenize(tokenizer: EpisodeTokenizer, check_cancel: CancelCheck, queries: Queries) -> RescoringBatch:
    episodes, is_first = [], []
    for episode, grids in queries:
        for number, grid in enumerate(grids):
            answered = episode._replace(context=(), slots=()) if number else episode
            episodes.append(answered._replace(answer=grid).viewed())
            is_first.append(number == 0)
    read = np.array([tokenizer.lengths(each)[0] for each in episodes], np.int64)
    tokens = tokenizer.packed(episodes)
    first, rest = np.array(is_first, bool), map(tokenizer.decoder_sequences, episodes)
    sequences = [list(islice(rest, len(grids))) for _, grids in queries]
    readers = [list(chain(*group)) for group in sequences if group]
    attention = local_attention(read[first].tolist(), readers, tokenizer.causal, check_cancel)
    lengths = [list(map(sum, group)) for group in sequences]
    return RescoringBatch(tokens._replace(encoder=tokens.encoder[first.repeat(read)]), attention, lengths)


@torch.no_grad()
def _summed_scores(family: Family, model: nn.Module, batch: RescoringBatch) -> list[float]:
    if not any(batch.lengths):
        return []
    encoder, decoder, targets = (to_device(each, next(model.parameters()).device) for each in batch.tokens)
    logits = family.logits(model, encoder.int(), decoder.int(), batch.attention)[-1]
    losses = F.cross_entropy(logits, targets.long(), ignore_index=NO_TARGET, reduction="none").cpu().double().numpy()
    starts = np.cumsum([0, *(length for group in batch.lengths for length in group)])[:-1]
    return (-np.add.reduceat(losses, starts)).tolist()
