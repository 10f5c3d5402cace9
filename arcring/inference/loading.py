"""What solving needs of a checkpoint or an export."""

import contextlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from arcring.checkpoint import CheckpointVanished, open_checkpoint
from arcring.checkpoint.record import RunRecord
from arcring.config.settings import Settings
from arcring.config.values import Values, build, flatten
from arcring.model.transformer import Transformer
from arcring.runtime.precision import compute_dtype

logger = logging.getLogger(__name__)

RETRIES = 3


@dataclass(frozen=True)
class LoadedModel:
    settings: Settings
    weights: dict[str, Tensor]
    task_rows: dict[str, int]
    identity: str
    description: str

    @classmethod
    def load(cls, path: Path | str, changes: Values) -> "LoadedModel":
        """The run's settings with `changes`, and the weights that they call for."""
        for _ in range(RETRIES):
            with contextlib.suppress(CheckpointVanished):  # A live run has pruned it, and has a newer one.
                return cls._load(path, changes)
        return cls._load(path, changes)

    @classmethod
    def _load(cls, path: Path | str, changes: Values) -> "LoadedModel":
        checkpoint = open_checkpoint(path)
        record = RunRecord.from_checkpoint(checkpoint)
        settings = build(flatten(record.settings) | changes)
        if checkpoint.manifest.get("averaged") and not settings.inference.use_ema:
            logger.warning("%s holds only averaged weights, so they are used in spite of --no-use-ema.", path)
        weights = checkpoint.weights(settings.inference.use_ema)
        description = f"{checkpoint.path}, step {checkpoint.step:,}"
        return cls(settings, weights, record.task_rows, checkpoint.identity, description)

    def changed(self, changes: Values) -> "LoadedModel":
        return replace(self, settings=build(flatten(self.settings) | changes))

    def dtype(self, device: torch.device) -> torch.dtype:
        return compute_dtype(self.settings.speed.precision, device)

    def model(self, device: torch.device, dtype: torch.dtype) -> Transformer:
        """A plain model with a copy of the weights."""
        settings = self.settings
        model = Transformer(settings.model, self._rows, settings.training.dropout, settings.speed.recompute)
        return model.with_weights(self.weights, device, dtype)

    @property
    def _rows(self) -> int:
        return len(self.weights["task_embedding"]) if self.settings.model.task_embedding else 1
