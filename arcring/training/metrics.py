"""Exact sums of the teacher-forced metrics over all ranks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from arcring.config.settings import Settings
from arcring.data.batches import Batch, MicroBatch
from arcring.data.tokenizer import NO_TARGET
from arcring.model.loss import loss_terms
from arcring.runtime.world import World, add_up

SUMS = ("loss", "log_z", "top1", "top2", "target_tokens", "solved", "examples", "tokens")


@dataclass(frozen=True)
class Metrics:
    loss: float = 0.0
    log_z: float = 0.0
    top1: int = 0
    top2: int = 0
    target_tokens: int = 0
    solved: int = 0
    examples: int = 0
    tokens: int = 0
    log_z_max: float | None = None
    terms: Mapping[str, float] = field(default_factory=dict)
    """The parts of `loss` that a user's --loss names."""

    def __add__(self, other: "Metrics") -> "Metrics":
        sums = {name: getattr(self, name) + getattr(other, name) for name in SUMS}
        peaks = [each.log_z_max for each in (self, other) if each.log_z_max is not None]
        terms = {name: self.terms.get(name, 0.0) + other.terms.get(name, 0.0) for name in {**self.terms, **other.terms}}
        return Metrics(**sums, log_z_max=max(peaks, default=None), terms=terms)

    def as_logged(self) -> dict[str, float]:
        targets = self.target_tokens or math.nan
        return {
            "loss": self.loss / targets,
            **{f"loss_{name}": value / targets for name, value in self.terms.items()},
            "top1": self.top1 / targets,
            "top2": self.top2 / targets,
            "target_tokens": self.target_tokens,
            "solved": self.solved,
            "examples": self.examples,
        }


class MetricsAccumulator:
    """This rank's metrics. They stay on the device until `take` adds up all ranks' in one exchange."""

    def __init__(self, world: World, settings: Settings) -> None:
        self._world, self._settings = world, settings
        self._clear()

    def _clear(self) -> None:
        self._sums = torch.zeros(5, dtype=torch.float64, device=self._world.device)
        self._log_z_max = self._sums.new_full((), -math.inf)
        self._terms: dict[str, Tensor] = {}
        self._mistakes: list[Tensor] = []
        self._tokens = 0

    def begin(self, micro_batch: MicroBatch) -> None:
        self._mistakes.append(self._sums.new_zeros(len(micro_batch.lengths)))
        self._tokens += sum(map(sum, micro_batch.lengths))

    def summed_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The loss summed over this rank's target tokens. Their metrics are recorded on the way."""
        terms = loss_terms(self._settings, logits, batch)
        loss = torch.stack(list(terms.values())).sum()
        with torch.no_grad():
            is_target, log_z = batch.targets != NO_TARGET, logits.logsumexp(1)
            chosen = logits.gather(1, batch.targets.clamp(min=0)[:, None])
            rivals = logits.shape[1] - 1 - (logits < chosen).sum(1)  # A tie, or a NaN, counts against the target.
            counts = torch.stack([is_target & (rivals < 1), is_target & (rivals < 2), is_target]).sum(1)
            self._sums += torch.cat([loss[None], log_z.where(is_target, 0).sum()[None], counts.double()])
            self._mistakes[-1].index_add_(0, batch.owners, (is_target & (rivals >= 1)).double())
            if len(log_z):
                self._log_z_max = self._log_z_max.maximum(log_z.where(is_target, -math.inf).max())
            if self._settings.training.loss is not None:
                self._terms = {name: term.double() + self._terms.get(name, 0) for name, term in terms.items()}
        return loss

    def take(self) -> Metrics:
        return self.take_with(self._sums.new_zeros(()))[0]

    def take_with(self, extra: Tensor) -> tuple[Metrics, float]:
        """The metrics, and the scalar `extra` summed over the ranks, after one wait for the device."""
        world = self._world
        # A maximum travels in a sum as one entry for each rank.
        maxima = torch.nn.functional.pad(self._log_z_max[None], (world.rank, world.size - 1 - world.rank))
        parts = [self._sums, maxima, *(term[None] for term in self._terms.values()), *self._mistakes]
        # Under offload `extra` is on the host already.
        values = torch.cat([torch.cat(parts).to(extra.device), extra[None]])
        values = add_up(values, world)
        sums, maxima, terms, mistakes = values[:-1].split(
            [5, world.size, len(self._terms), sum(map(len, self._mistakes))]
        )
        loss, log_z, top1, top2, targets = sums.tolist()
        metrics = Metrics(
            *(loss, log_z, int(top1), int(top2), int(targets), int((mistakes == 0).sum()), len(mistakes), self._tokens),
            log_z_max=maxima.max().item() if targets else None,
            terms=dict(zip(self._terms, terms.tolist(), strict=True)),
        )
        self._clear()
        return metrics, values[-1].item()
