"""A trained model's settings and weights, from a checkpoint or an export."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from arcring.checkpoint import Checkpoint, CheckpointVanished, open_checkpoint
from arcring.checkpoint.record import RunRecord
from arcring.config.plugins import require_plugins
from arcring.config.settings import Settings
from arcring.config.values import Values, build, flatten
from arcring.model.building import load_model
from arcring.runtime.precision import compute_dtype
from arcring.runtime.world import World

logger = logging.getLogger(__name__)

RETRIES = 4


@dataclass(frozen=True)
class LoadedModel:
    settings: Settings
    weights: Mapping[str, Tensor]
    task_rows: Mapping[str, int]
    """Each known `Task.key`'s row of the task embedding."""
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.settings.speed.precision, self.device)

    @cached_property
    def model(self) -> nn.Module:
        return self.build(self.dtype)

    def build(self, dtype: torch.dtype) -> nn.Module:
        """An unsharded model in evaluation mode, with its own copy of the weights."""
        return load_model(self.settings, 1 + len(self.task_rows), self.weights, self.device, dtype).eval()


def read_checkpoint(
    path: Path, world: World, choose_settings: Callable[[RunRecord, Checkpoint], Settings]
) -> tuple[Checkpoint, RunRecord, LoadedModel]:
    """Collective. Only rank 0 reads files. Each rank chooses its own settings, which may not be picklable."""

    def read() -> tuple[Checkpoint, RunRecord, LoadedModel]:
        checkpoint = world.on_main(lambda: open_checkpoint(path))
        saved = RunRecord.from_checkpoint(checkpoint)
        settings = world.on_all(lambda: choose_settings(saved, checkpoint))
        if checkpoint.manifest.get("averaged") and not settings.inference.use_ema:
            logger.warning("%s holds only averaged weights, so they are used in spite of --no-use-ema.", path)
        weights = world.on_main(lambda: checkpoint.weights(settings.inference.use_ema))
        return checkpoint, saved, LoadedModel(settings, weights, saved.task_rows, world.device)

    for _ in range(RETRIES):
        try:
            return read()
        except CheckpointVanished:
            logger.info("the checkpoint was pruned while it was being read; taking the newest again")
    return read()


def solving_settings(saved: Settings, changes: Values, adapts: bool = False) -> Settings:
    """The run's settings with `changes`, which must name the user's code that the work needs."""
    settings = build(flatten(saved) | changes)
    require_plugins(saved, settings, ["model_class", "augment", *["loss"] * adapts])
    return settings
