"""The model at its plainest: one device, padded batches, masked SDPA and torch's own loss.

It shares the modules and the tokenizer with the trainer. It uses neither the ring, FSDP nor our metrics. A
pretrained model runs as Transformers runs it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from arcring.config.plugins import load_plugin
from arcring.config.settings import Settings
from arcring.data.batches import NO_TARGET, Attend, Attention, EpisodeTokenizer
from arcring.data.episodes import Episode
from arcring.models.family import Family

GROUP_TOKENS = 16384


class Outcome(NamedTuple):
    """What a step finds before the optimizer acts. The loss, and so each gradient, is the mean over target tokens."""

    loss: float
    counts: dict[str, int]
    gradients: dict[str, Tensor]


class PaddedBatch(NamedTuple):
    """One row for each episode. Padding stands at the end of a row."""

    encoder: Tensor  # (episodes, places, columns)
    decoder: Tensor
    targets: Tensor  # (episodes, places)
    encoder_mask: Tensor  # (episodes, places): true at real tokens
    decoder_parts: Tensor  # (episodes, places): the number of each token's sequence from 1, and 0 at padding

    def to(self, device: torch.device) -> "PaddedBatch":
        return PaddedBatch(*(each.to(device) for each in self))

    def logits(self, family: Family, model: nn.Module, attention: Attention | None = None) -> list[Tensor]:
        """Each output is (episodes, places, symbols). The default attention is masked SDPA."""
        if family.settings.model.pretrained is not None:
            inputs = {"input_ids": self.decoder[..., 0]}  # Padding lies in every real token's future.
            if self.encoder_mask.any():
                inputs = {"input_ids": self.encoder[..., 0], "decoder_input_ids": self.decoder[..., 0]}
                inputs["attention_mask"] = self.encoder_mask
            logits = model(**inputs, use_cache=False).logits
            return [logits.to(torch.promote_types(logits.dtype, torch.float32))]
        padded = partial(masked_attention, mask=self.encoder_mask[:, None])
        decoder: Attend = partial(_causal_attention, episodes=len(self.targets))
        if not family.tokenizer.masks.causal:
            decoder = partial(masked_attention, mask=self.decoder_parts[:, :, None] == self.decoder_parts[:, None])
        attention = attention or Attention(padded, decoder, padded)
        outputs = family.logits(model, self.encoder.flatten(0, 1), self.decoder.flatten(0, 1), attention)
        return [each.unflatten(0, self.targets.shape) for each in outputs]

    def summed_loss(self, outputs: Sequence[Tensor], settings: Settings) -> Tensor:
        return torch.stack([self._summed_loss(logits, settings) for logits in outputs]).mean()

    def _summed_loss(self, logits: Tensor, settings: Settings) -> Tensor:
        if settings.training.loss is None:
            return F.cross_entropy(
                logits.flatten(0, 1), self.targets.flatten(), ignore_index=NO_TARGET, reduction="sum"
            )
        is_target, loss = self.targets != NO_TARGET, load_plugin("loss", settings.training.loss)
        terms = loss(logits[is_target], self.targets[is_target], self.decoder[is_target])
        return torch.stack([values.sum() for values in terms.values()]).sum()

    def counts(self, logits: Tensor) -> dict[str, int]:
        hits = logits.topk(2).indices == self.targets[..., None]
        is_target = self.targets != NO_TARGET
        return {
            "top1": int(hits[..., 0].sum()),
            "top2": int(hits.sum()),
            "target_tokens": int(is_target.sum()),
            "solved": int((hits[..., 0] == is_target).all(1).sum()),
            "examples": len(self.targets),
        }


def pad_episodes(episodes: Sequence[Episode], tokenizer: EpisodeTokenizer, multiple: int = 1) -> PaddedBatch:
    rows = []
    for episode in episodes:
        encoder, decoder, targets = (torch.from_numpy(stream).int() for stream in tokenizer.packed([episode]))
        parts = 1 + torch.repeat_interleave(torch.tensor(tokenizer.decoder_sequences(episode)))
        rows.append((encoder, decoder, targets.long(), torch.ones(len(encoder), dtype=torch.bool), parts))
    columns = zip(zip(*rows, strict=True), (0, 0, NO_TARGET, 0, 0), strict=True)
    return PaddedBatch(*(pad(column, multiple, value) for column, value in columns))


def pad(rows: Sequence[Tensor], multiple: int = 1, value: int = 0) -> Tensor:
    """Stack rows, filled up to the longest, to at least one place, and to a multiple of `multiple`."""
    places = -(-max(1, *map(len, rows)) // multiple) * multiple
    padded = rows[0].new_full((len(rows), places, *rows[0].shape[1:]), value)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def heads_first(x: Tensor, episodes: int) -> Tensor:
    return rearrange(x, "(episodes places) heads size -> episodes heads places size", episodes=episodes)


def tokens_first(x: Tensor) -> Tensor:
    return rearrange(x, "episodes heads places size -> (episodes places) heads size")


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """`mask` is (episodes, queries or 1, keys). SDPA gives zeros to an episode that has no keys."""
    q, k, v = (heads_first(x, len(mask)) for x in (q, k, v))
    return tokens_first(F.scaled_dot_product_attention(q, k, v, mask[:, None]))


def _causal_attention(q: Tensor, k: Tensor, v: Tensor, episodes: int) -> Tensor:
    """Padding lies in every real token's future, so the kernel's own causal mask hides it."""
    q, k, v = (heads_first(x, episodes) for x in (q, k, v))
    return tokens_first(F.scaled_dot_product_attention(q, k, v, is_causal=True))


def reference_outcome(family: Family, model: nn.Module, episodes: Sequence[Episode]) -> Outcome:
    """One step's outcome for a plain model on the CPU, whose own gradients are cleared before and after."""
    model.zero_grad()
    targets = int((family.tokenizer.packed(episodes).targets != NO_TARGET).sum())
    loss = 0.0
    counts: Counter[str] = Counter()
    for group in _groups(episodes, family.tokenizer):
        batch = pad_episodes(group, family.tokenizer)
        outputs = batch.logits(family, model)
        share = batch.summed_loss(outputs, family.settings) / targets
        share.backward()
        loss += share.item()
        counts.update(batch.counts(outputs[-1]))
    gradients = {
        name: torch.atleast_1d(torch.zeros_like(each) if each.grad is None else each.grad)  # As FSDP stores a scalar.
        for name, each in model.named_parameters()
        if each.requires_grad
    }
    model.zero_grad()
    return Outcome(loss, dict(counts), gradients)


def _groups(episodes: Sequence[Episode], tokenizer: EpisodeTokenizer) -> Iterator[list[Episode]]:
    """A batch whose padded form is large is cut by length, which bounds the memory."""
    rest = sorted(episodes, key=lambda episode: -sum(tokenizer.lengths(episode)))
    while rest:
        count = max(1, GROUP_TOKENS // sum(tokenizer.lengths(rest[0])))
        yield rest[:count]
        rest = rest[count:]
