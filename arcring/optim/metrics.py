"""Exact sums of the teacher-forced metrics over all ranks."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from arcring.data.batches import Batch, MicroBatch
from arcring.runtime.world import World, add_up

SUMS = ("loss", "log_z", "top1", "top2", "target_tokens", "solved", "examples", "tokens", "dropped_pairs")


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
    dropped_pairs: int = 0
    log_z_max: float | None = None
    terms: Mapping[str, float] = field(default_factory=dict)
    """The parts of `loss`, where it has several or a user's --loss names them."""
    sources: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Where there are several sources of tasks: the `examples`, `target_tokens` and `loss` of each."""

    def __add__(self, other: "Metrics") -> "Metrics":
        sums = {name: getattr(self, name) + getattr(other, name) for name in SUMS}
        peaks = [each.log_z_max for each in (self, other) if each.log_z_max is not None]
        names = {**self.sources, **other.sources}
        sources = {name: _added([each.sources.get(name, {}) for each in (self, other)]) for name in names}
        return Metrics(
            **sums, log_z_max=max(peaks, default=None), terms=_added([self.terms, other.terms]), sources=sources
        )

    def as_logged(self) -> dict[str, Any]:
        targets = self.target_tokens or math.nan
        named = sum(sums["examples"] for sums in self.sources.values())  # An epoch may have begun without names.
        by_source = {
            name: {"share": sums["examples"] / named, "loss": sums["loss"] / sums["target_tokens"]}
            for name, sums in sorted(self.sources.items())
        }
        return {
            "loss": self.loss / targets,
            **{f"loss_{name}": value / targets for name, value in self.terms.items()},
            "top1": self.top1 / targets,
            "top2": self.top2 / targets,
            "target_tokens": self.target_tokens,
            "solved": self.solved,
            "examples": self.examples,
            **({"dropped_pairs": self.dropped_pairs} if self.dropped_pairs else {}),
            **({"by_source": by_source} if by_source else {}),
        }


def _added(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """By name. A part may lack any of the names."""
    sums: Counter[str] = Counter()
    for part in parts:
        sums.update(part)
    return dict(sorted(sums.items()))


class MetricsAccumulator:
    """This rank's metrics. They stay on the device until `take` adds up all ranks'."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._clear()

    def _clear(self) -> None:
        self._sums = torch.zeros(4, dtype=torch.float64, device=self._world.device)
        self._log_z_max = self._sums.new_full((), -math.inf)
        self._terms: dict[str, Tensor] = {}
        self._episodes: list[Tensor] = []  # For each micro-batch, (episodes, 3): mistakes, target tokens and loss.
        self._sources: list[str] = []
        self._tokens = self._dropped = 0

    def begin(self, micro_batch: MicroBatch) -> None:
        self._episodes.append(self._sums.new_zeros(len(micro_batch.lengths), 3))
        self._sources += micro_batch.sources
        self._dropped += micro_batch.dropped_pairs
        self._tokens += sum(map(sum, micro_batch.lengths))

    @torch.no_grad()
    def add(self, batch: Batch, logits: Tensor, losses: Tensor, terms: Mapping[str, Tensor]) -> None:
        """The tensors have a row for each of the batch's target tokens."""
        targets, owners, in_answer = (
            each[batch.target_rows] for each in (batch.targets, batch.owners, batch.in_answer)
        )
        log_z, losses = logits.logsumexp(1), losses.double()
        chosen = logits.gather(1, targets[:, None])
        rivals = logits.shape[1] - 1 - (logits < chosen).sum(1)  # A tie, or a NaN, counts against the target.
        self._sums += torch.stack([losses, log_z, rivals < 1, rivals < 2]).sum(1)
        self._episodes[-1].index_add_(
            0, owners, torch.stack([(rivals >= 1) & in_answer, torch.ones_like(losses), losses], dim=1)
        )
        if len(log_z):
            self._log_z_max = self._log_z_max.maximum(log_z.max())
        for name, values in terms.items():
            self._terms[name] = values.sum(dtype=torch.float64) + self._terms.get(name, 0)

    def take(self) -> Metrics:
        return self.take_with(self._sums.new_zeros(()))[0]

    def take_with(self, extra: Tensor) -> tuple[Metrics, float]:
        """The metrics, and the scalar `extra` summed over the ranks, after one wait for the device."""
        world = self._world
        # A maximum travels in a sum as one entry for each rank.
        maxima = torch.nn.functional.pad(self._log_z_max[None], (world.rank, world.size - 1 - world.rank))
        parts = [*(term[None] for term in self._terms.values()), self._sums, maxima, *map(torch.ravel, self._episodes)]
        # Under offload `extra` is on the host already.
        values = torch.cat([torch.cat(parts).to(extra.device), extra[None]]).cpu()
        terms = dict(zip(self._terms, values[: len(self._terms)].tolist(), strict=True))
        values = add_up(torch.cat([values[len(terms) :], values.new_tensor([len(terms)])]), world)
        if values[-1]:  # Ranks may have met different terms, so those travel with their names.
            terms = _added(world.gather(terms))
        sums, maxima, episodes = values[:-2].split([4, world.size, 3 * len(self._sources)])
        (loss, log_z, top1, top2), (mistakes, targets, losses) = sums.tolist(), episodes.view(-1, 3).T
        sources = {}
        for name in filter(None, set(self._sources)):
            rows = [row for row, source in enumerate(self._sources) if source == name]
            tokens, summed = (each[rows].sum().item() for each in (targets, losses))
            sources[name] = {"examples": len(rows), "target_tokens": tokens, "loss": summed}
        counts = int(top1), int(top2), int(targets.sum()), int((mistakes == 0).sum()), len(mistakes)
        peak = maxima.max().item() if targets.any() else None
        metrics = Metrics(loss, log_z, *counts, self._tokens, self._dropped, peak, terms, sources)
        self._clear()
        return metrics, values[-2].item()
