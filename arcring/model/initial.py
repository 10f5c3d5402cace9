"""Initial weights. Each depends on the seed and its name alone, never on the topology."""

import torch
from torch import Tensor

from arcring.config.settings import ModelSettings
from arcring.data.augmentation import COLOURS
from arcring.tasks.draws import derive_seed

FILLED_WITH = {"task_gates": 0.3, "task_gains": 1.0}
START_SMALL = ("attention_out.weight", "cross_out.weight", "down.weight", "head.weight")


def initial_weight(name: str, shape: torch.Size, settings: ModelSettings, seed: int) -> Tensor:
    if name in FILLED_WITH:
        return torch.full(shape, FILLED_WITH[name])
    deviation = 0.1 if name.endswith("embedding") else (0.1 if name.endswith(START_SMALL) else 1.0) * shape[1] ** -0.5
    weight = deviation * torch.randn(shape, generator=torch.Generator().manual_seed(derive_seed("weights", seed, name)))
    if settings.copy_init:
        _open_copy_path(name, weight, settings)
    return weight


def _open_copy_path(name: str, weight: Tensor, settings: ModelSettings) -> None:
    """A cell's colour starts in the first 10 channels, and goes through each first cross-attention head to its logit.

    Then only where to look is left to learn. From random weights, neither half has a gradient until the other works.
    """
    identity = torch.eye(COLOURS)
    if name == "feature_embedding":
        weight[:, :COLOURS] = 0
        weight[:COLOURS, :COLOURS] = 5 * identity
    elif name.endswith("cross_kv.weight"):
        values = weight[settings.heads * settings.head_dim :]
        values[:COLOURS] = 0
        values[:COLOURS, :COLOURS] = identity
    elif name.endswith("cross_out.weight"):
        weight[:COLOURS, :COLOURS] += 1.5 * identity
    elif name == "head.weight":
        weight[:COLOURS, :COLOURS] += 0.7 * identity
