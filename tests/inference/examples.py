"""Small random tasks and models."""

import numpy as np
import torch

from arcring.config.settings import ModelSettings
from arcring.model.transformer import Transformer
from arcring.tasks.task import Pair, Task, TaskSet


def random_tasks(count=5, side=4, seed=0):
    """The first task has no demonstration, and every other task has two test inputs."""
    random = np.random.default_rng(seed)

    def grid():
        return random.integers(0, 10, random.integers(1, side + 1, 2), dtype=np.uint8)

    return TaskSet.from_tasks(
        Task(f"t{n}", [Pair(grid(), grid()) for _ in range(min(n, 3))], [Pair(grid(), None) for _ in range(1 + n % 2)])
        for n in range(count)
    )


def random_model(dtype=torch.float32, **options):
    """Its weights are large, so that every feature of a token changes the answer."""
    shape = {"encoder_layers": 1, "decoder_layers": 2, "width": 16, "heads": 2, "head_dim": 8, "max_side": 5}
    model = Transformer(ModelSettings(**shape | {"feed_forward_width": 16} | options), task_rows=3, dropout=0.5)
    generator = torch.Generator().manual_seed(0)
    weights = {name: 0.4 * torch.randn(weight.shape, generator=generator) for name, weight in model.named_parameters()}
    return model.with_weights(weights, dtype=dtype).eval()
