"""Decoding for a model that has only a `forward`: every step runs it on all tokens so far."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from arcring.inference.buckets import Shape
from arcring.inference.packed import CancelCheck, packed_attention, to_device
from arcring.inference.prompts import Prompts
from arcring.model.building import run_model


@dataclass(frozen=True)
class Prefixes:
    """Each row's tokens. It takes the place of a `Cache`, and has its methods."""

    model: nn.Module
    encoder: Sequence[Tensor]
    decoder: list[Tensor]
    check_cancel: CancelCheck

    @classmethod
    def prefill(cls, model: nn.Module, prompts: Prompts, check_cancel: CancelCheck) -> Self:
        device = next(model.parameters()).device
        encoder = to_device(prompts.encoder, device).int().split(prompts.encoder_lengths)
        decoder = to_device(prompts.decoder, device).int().split(prompts.decoder_lengths)
        return cls(model, encoder, list(decoder), check_cancel)

    def select(self, rows: Sequence[int], *_room: object) -> Self:
        return replace(self, encoder=[self.encoder[row] for row in rows], decoder=[self.decoder[row] for row in rows])

    def step(self, tokens: Tensor, position: Tensor, shape: Shape) -> Tensor:
        for row, token in enumerate(tokens.split(1)):
            self.decoder[row] = torch.cat([self.decoder[row], token])
        encoder, decoder = list(self.encoder[: shape.rows]), self.decoder[: shape.rows]
        lengths = [len(stream) for stream in decoder]
        attention = packed_attention([len(stream) for stream in encoder], lengths, self.check_cancel)
        logits = run_model(self.model, torch.cat(encoder), torch.cat(decoder), attention)
        return logits[to_device(np.cumsum(lengths) - 1, logits.device)]
