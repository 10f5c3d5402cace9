"""Learning-rate schedules. The rate is a function of the step, so a checkpoint needs no scheduler state."""

import math

from arcring.config.settings import OptimizerSettings


def learning_rate(settings: OptimizerSettings, step: int, total_steps: int, epochs_done: int) -> float:
    """The rate of step `step`, counted from 1."""
    after_warmup = max(0, step - 1 - settings.warmup_steps)
    final, length = settings.final_lr_ratio, max(1, total_steps - 1 - settings.warmup_steps)
    match settings.lr_schedule:
        case "constant":
            factor = 1.0
        case "step":
            factor = max(final, settings.lr_decay_rate ** (epochs_done // settings.lr_step_epochs))
        case "cosine":
            factor = final + (1 - final) * (1 + math.cos(math.pi * min(1, after_warmup / length))) / 2
        case "wsd":
            factor = final + (1 - final) * min(1, max(0, length - after_warmup) / (settings.lr_decay_share * length))
    return settings.lr * factor * min(1, step / max(1, settings.warmup_steps))
