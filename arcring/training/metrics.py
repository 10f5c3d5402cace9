"""The loss, and exact sums of the teacher-forced figures over all ranks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from arcring.data.batches import Batch, MicroBatch
from arcring.data.tokenizer import NO_TARGET
from arcring.runtime.topology import add_up
from arcring.runtime.world import World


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

    def __add__(self, other: "Metrics") -> "Metrics":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items() if name != "log_z_max"}
        peaks = [each.log_z_max for each in (self, other) if each.log_z_max is not None]
        return Metrics(**sums, log_z_max=max(peaks, default=None))

    def figures(self) -> dict[str, float]:
        targets = self.target_tokens or math.nan
        return {
            "loss": self.loss / targets,
            "top1": self.top1 / targets,
            "top2": self.top2 / targets,
            "target_tokens": self.target_tokens,
            "solved": self.solved,
            "examples": self.examples,
        }


class MetricsAccumulator:
    """This rank's figures. They stay on the device until `take` adds up all ranks' in one exchange."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._clear()

    def _clear(self) -> None:
        self._sums = torch.zeros(5, dtype=torch.float64, device=self._world.device)
        self._peaks = torch.zeros(self._world.size, dtype=torch.float64, device=self._world.device)
        self._peaks[self._world.rank] = -math.inf
        self._mistakes: list[Tensor] = []
        self._tokens = 0

    def begin(self, micro_batch: MicroBatch) -> None:
        self._mistakes.append(self._sums.new_zeros(len(micro_batch.lengths)))
        self._tokens += sum(map(sum, micro_batch.lengths))

    def summed_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The cross-entropy summed over this rank's target tokens. Their figures are noted on the way."""
        is_target = batch.targets != NO_TARGET
        log_z = logits.logsumexp(1)
        chosen = logits.gather(1, batch.targets.clamp(min=0)[:, None])
        loss = (log_z - chosen[:, 0]).where(is_target, 0).sum()
        with torch.no_grad():
            # A tie, or a NaN, counts against the target.
            rivals = logits.shape[1] - 1 - (logits < chosen).sum(1)
            counts = torch.stack([is_target & (rivals < 1), is_target & (rivals < 2), is_target]).sum(1)
            self._sums += torch.cat([loss[None], log_z.where(is_target, 0).sum()[None], counts.double()])
            self._mistakes[-1].index_add_(0, batch.owners, (is_target & (rivals >= 1)).double())
            if len(log_z):
                peak = self._peaks[self._world.rank]
                peak.copy_(peak.maximum(log_z.where(is_target, -math.inf).max()))
        return loss

    def take(self) -> Metrics:
        values = add_up(torch.cat([self._sums, self._peaks, *self._mistakes]), self._world)
        sums, peaks, mistakes = values.split([5, self._world.size, len(values) - 5 - self._world.size])
        loss, log_z, top1, top2, targets = sums.tolist()
        solved = int((mistakes == 0).sum())
        peak = peaks.max().item() if targets else None
        totals = Metrics(loss, log_z, int(top1), int(top2), int(targets), solved, len(mistakes), self._tokens, peak)
        self._clear()
        return totals
