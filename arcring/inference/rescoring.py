"""The teacher-forced log-probability of given answers."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F

from arcring.data.batches import Attention
from arcring.data.episodes import Episode
from arcring.data.tokenizer import NO_TARGET
from arcring.inference.packed import CancelCheck, never_cancel, pack, packed_attention
from arcring.model.transformer import Transformer
from arcring.tasks.task import Grid


@torch.no_grad()
def log_probabilities(
    model: Transformer,
    episodes: Sequence[Episode],
    grids: Sequence[Sequence[Grid]],
    check_cancel: CancelCheck = never_cancel,
) -> list[list[float]]:
    """For each episode, that of each of its `grids` as its answer. The encoder reads an episode once for all."""
    device = model.feature_embedding.device
    encoder = [model.tokenizer(episode).encoder for episode in episodes]
    by_episode = [
        [model.tokenizer(episode._replace(context=(), slots=(), answer=grid)) for grid in answers]
        for episode, answers in zip(episodes, grids, strict=True)
    ]
    answers = [answer for group in by_episode for answer in group]
    read, lengths = [len(stream) for stream in encoder], [len(answer.decoder) for answer in answers]
    attention = Attention(
        packed_attention(read, read, check_cancel),
        packed_attention(lengths, lengths, check_cancel, causal=True),
        packed_attention([sum(len(answer.decoder) for answer in group) for group in by_episode], read, check_cancel),
    )
    logits = model(pack(encoder, device), pack([answer.decoder for answer in answers], device), attention)
    targets = pack([answer.targets for answer in answers], device).long()
    losses = F.cross_entropy(logits, targets, ignore_index=NO_TARGET, reduction="none").cpu().double().numpy()
    sums = iter((-np.add.reduceat(losses, np.cumsum([0, *lengths[:-1]]))).tolist())
    return [list(islice(sums, len(group))) for group in by_episode]
