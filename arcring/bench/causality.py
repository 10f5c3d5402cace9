"""Whether a decoder sees the future. One that does learns to read its answers, and cannot generate them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from arcring.config.settings import Settings
from arcring.data.batches import local_batch
from arcring.data.episodes import Episode
from arcring.data.tokenizer import Tokenizer
from arcring.model.building import run_model

CUTS = 4


@torch.no_grad()
def look_ahead(model: nn.Module, settings: Settings, episodes: Sequence[Episode]) -> float:
    """How far logits move when later decoder tokens are replaced, as a share of the largest logit.

    `model` is plain and on the CPU. Its own random draws and its buffers are the same in every pass.
    """
    episode = sorted(episodes, key=lambda each: each.target_tokens)[len(episodes) // 2]
    batch = local_batch([episode], Tokenizer(settings.model), torch.device("cpu"))
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def logits(decoder: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            result = run_model(model, batch.encoder, decoder, batch.attention())
        for name, buffer in model.named_buffers():
            buffer.copy_(buffers[name])
        return result

    plain, first, largest = logits(batch.decoder), int(batch.target_rows[0]), 0.0
    for cut in np.unique(np.linspace(first + 1, len(plain) - 1, CUTS).astype(int)).tolist():
        changed = batch.decoder.clone()
        changed[cut:] = batch.decoder[first]  # The token that asks for the height differs from every later one.
        moved = (logits(changed) - plain)[:cut].abs().max() / plain.abs().max().clamp(min=1e-12)
        largest = max(largest, float(moved))
    return largest
