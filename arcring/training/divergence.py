"""Telling ruined weights from sound ones, and the flags with which a run that has diverged goes on."""

import math
from contextlib import suppress
from pathlib import Path

import torch

from arcring.checkpoint.reading import Checkpoint, CheckpointDamaged, Sharded
from arcring.checkpoint.recovery import own_manifests
from arcring.config.settings import OptimizerSettings, flag
from arcring.optim.optimizer import Optimizer
from arcring.training.position import Position

MOST_GROWTH = 10.0
"""Weights have diverged once their root mean square is this many times 1, and this many times its initial value."""
HIGHEST_SANE_LR = 0.1


class Divergence:
    """Build it before a checkpoint is loaded. That and `weight_norm` are collective."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        count = sum(parameter.numel() for parameter in optimizer.parameters.values())
        self.largest_norm = MOST_GROWTH * max(math.sqrt(count), self.weight_norm())
        self.began_ruined = False
        """Whether this launch loaded weights that had diverged. Then its own rate is not to blame."""

    def weight_norm(self) -> float:
        return self._optimizer.norm(self._optimizer.weights())

    def way_back(self, run_dir: Path, position: Position, preset_lr: float | None) -> str:
        """The end of a failure's message. It reads checkpoints, so one rank calls it."""
        sound = self._last_sound(run_dir, position.updates)
        step, earlier_lr = (sound.step, sound.state["settings"]["lr"]) if sound else (0, None)
        settings = self._optimizer.settings
        lr = settings.lr
        if lr > HIGHEST_SANE_LR or not (self.began_ruined or _other_causes(settings, lr)):
            lr = _lower_lr(lr, earlier_lr, preset_lr)
        changes = {"lr": lr} | _other_causes(settings, lr)
        flags = " ".join(f"{flag(name)} {value:g}" for name, value in changes.items())
        return (
            f"To go back to step {step} and keep the later work aside, run the same command with "
            f"`--rewind {unused_rewind(step, position.rewinds)} {flags}`"
        )

    def _last_sound(self, run_dir: Path, updates: int) -> Checkpoint | None:
        """Not one with the present weights: a lower rate cannot mend weights that give no gradient."""
        for path, manifest in own_manifests(run_dir):
            with suppress(CheckpointDamaged):
                if manifest.get("diverged") or (checkpoint := Sharded(path)).state["progress"]["updates"] >= updates:
                    continue
                weights = checkpoint.weights(averaged=False)  # Checkpoints of 0.1.0 are never marked as diverged.
                norms = [torch.linalg.vector_norm(weights[name]).item() for name in self._optimizer.parameters]
                if math.hypot(*norms) <= self.largest_norm:
                    return checkpoint
        return None


def unused_rewind(step: int, used: list[str]) -> str:
    """The value of --rewind that goes back to `step` once more."""
    values = (str(step), *(f"{step}:{attempt}" for attempt in range(2, len(used) + 2)))
    return next(value for value in values if value not in used)


def _lower_lr(lr: float, *known: float | None) -> float:
    """A rate that the run has had, or else a tenth of `lr`, or else the default."""
    fallback = lr / 10 if lr <= HIGHEST_SANE_LR else OptimizerSettings.lr
    return next((each for each in known if each and each < min(lr, HIGHEST_SANE_LR)), fallback)


def _other_causes(settings: OptimizerSettings, lr: float) -> dict[str, float]:
    """The defaults of those other settings that would ruin weights at this rate."""
    suspects = {
        "embedding_lr_scale": lr * settings.embedding_lr_scale > 1,
        "weight_decay": lr * settings.weight_decay > 0.1,
        "epsilon": settings.epsilon < 1e-30,
    }
    return {name: getattr(OptimizerSettings, name) for name, suspect in suspects.items() if suspect}
