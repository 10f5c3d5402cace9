"""Initial weights. Each module draws its own, from a generator that depends on the seed and the weight's name alone."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from arcring.data.augmentation import COLOURS
from arcring.tasks.draws import derive_seed

TABLE_DEVIATION = 0.1


class Initialiser(NamedTuple):
    """For the weights of the module at `path`."""

    seed: int
    path: str

    def normal(self, name: str, like: Tensor, deviation: float) -> nn.Parameter:
        seed = derive_seed("weights", self.seed, f"{self.path}.{name}" if self.path else name)
        return nn.Parameter(deviation * torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)))


@torch.no_grad()
def open_copy_path(weights: Mapping[str, Tensor]) -> None:
    """--copy-init: a cell's colour starts in the first 10 channels, and passes through cross-attention to its logit.

    Then only where to look is left to learn. From random weights, neither half has a gradient until the other works.
    """
    identity = torch.eye(COLOURS)
    weights["feature_embedding"][:, :COLOURS] = 0
    weights["feature_embedding"][:COLOURS, :COLOURS] = 5 * identity
    weights["head.weight"][:COLOURS, :COLOURS] += 0.7 * identity
    for name, weight in weights.items():
        if name.endswith("cross_kv.weight"):
            values = weight[len(weight) // 2 :]
            values[:COLOURS] = 0
            values[:COLOURS, :COLOURS] = identity
        elif name.endswith("cross_out.weight"):
            weight[:COLOURS, :COLOURS] += 1.5 * identity
