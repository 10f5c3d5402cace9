"""Small random tasks and models."""

import numpy as np
import torch

from arcring.config.values import build, check_values
from arcring.inference.loading import LoadedModel
from arcring.models.family import family_of, saved_buffers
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


def model_settings(**options):
    shape = {"encoder_layers": 1, "decoder_layers": 2, "width": 16, "heads": 2, "head_dim": 8, "max_side": 5}
    return build(
        check_values(
            (shape | {"feed_forward_width": 16, "dropout": 0.5, "precision": "float32"} | options).items(), "test"
        )
    )


def random_model(device="cpu", task_rows=None, **options):
    """A `LoadedModel` for three rows of tasks. Its weights are large, so that every feature changes the answer."""
    settings, generator = model_settings(**options), torch.Generator().manual_seed(0)
    model = family_of(settings).build(3)
    weights = {name: 0.4 * torch.randn(weight.shape, generator=generator) for name, weight in model.named_parameters()}
    return LoadedModel(
        settings, weights | saved_buffers(model), task_rows or {"one": 1, "two": 2}, torch.device(device)
    )
