"""Training a task's networks from scratch, on the cells of its demonstrations."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from arcring.data.augmentation import dihedral_transform
from arcring.data.structure.analysis import Analysis
from arcring.data.structure.cells import DIHEDRALS, OWN, Cells, answer_cells, written_sources
from arcring.data.structure.encoding import Encoding
from arcring.inference.packed import CancelCheck
from arcring.model.task_network import TaskNetworks
from arcring.optim.group_lasso import GroupLassoAdam
from arcring.tasks.task import Grid

STEPS, WARMUP_STEPS, CELLS_PER_STEP, STEPS_PER_DRAW, LR = 300, 5, 32, 4, 0.012
FEATURE_PENALTY, VALUE_PENALTY, HEAD_PENALTY = 0.04, 0.004, 0.06


class Recipe(NamedTuple):
    dihedrals: tuple[int, ...]
    """The views that the network learns from and answers under."""
    penalty: float
    is_causal: bool
    """Whether it reads the answer's earlier cells, or writes all cells at once."""


ALL = tuple(range(DIHEDRALS))
RECIPES = (
    Recipe((0,), 0.4, False),
    Recipe(ALL, 0.4, False),
    Recipe((3,), 1.0, True),
    Recipe(ALL, 0.7, True),
    Recipe((0, 1), 0.7, False),
    Recipe((5,), 1.0, True),
    Recipe((0, 1, 2, 3), 0.7, False),
    Recipe((0,), 1.0, True),
    Recipe((6,), 0.7, True),
    Recipe(ALL, 1.0, False),
    Recipe((0,), 1.0, False),
    Recipe((0, 4), 0.4, True),
)
"""Networks take these in turn. Nothing says which symmetries a task has, or in which order its cells follow."""


class Demonstrations(NamedTuple):
    """The tensors start with (8, cells)."""

    encoding: Encoding
    inputs: Tensor
    colours: Tensor
    targets: Tensor

    @classmethod
    def of(cls, inputs: Sequence[Analysis], outputs: Sequence[Grid]) -> Self:
        parts, answers = [], []
        for analysis, output in zip(inputs, outputs, strict=True):
            shape = len(output), len(output.T)
            answers.append(np.stack([dihedral_transform(output, view).ravel() for view in ALL]))
            parts.append(answer_cells(analysis, shape).with_answer(answers[-1], written_sources(shape)))
        cells = Cells(*(np.concatenate(arrays, 1) for arrays in zip(*parts, strict=True)))
        encoding = Encoding(cells)
        dense = np.zeros((*cells.colours.shape[:2], encoding.inputs), np.uint8)
        np.put_along_axis(dense, encoding(cells), 1, 2)
        arrays = dense, cells.colours, np.concatenate(answers, 1, dtype=np.int64)
        return cls(encoding, *map(torch.from_numpy, arrays))


@torch.enable_grad()
def train_networks(
    demos: Demonstrations, recipes: Sequence[Recipe], generator: torch.Generator, check_cancel: CancelCheck
) -> TaskNetworks:
    """Each step takes a few cells, mostly those that the network last got wrong."""
    encoding = demos.encoding
    networks = TaskNetworks(len(recipes), encoding.inputs, encoding.copyable, generator)
    optimizers = _optimizers(networks, encoding, recipes)
    inputs, colours, targets = (each.flatten(0, 1) for each in (demos.inputs, demos.colours, demos.targets))
    in_view = torch.tensor([[view in recipe.dihedrals for view in ALL] for recipe in recipes])
    usable = in_view.repeat_interleave(demos.targets.shape[1], 1).float()
    # The probability of a wrong colour when a cell was last drawn. At first the cells that change count as harder.
    errors = usable * torch.where(colours[:, OWN] == targets, 0.3, 1.5)
    draws = torch.rand(STEPS // STEPS_PER_DRAW, len(recipes), STEPS_PER_DRAW * CELLS_PER_STEP, generator=generator)
    for number, uniform in enumerate(draws):
        check_cancel()
        floor = 0.002 + 0.3 * errors.sum(1, keepdim=True) / usable.sum(1, keepdim=True)
        bounds = errors.addcmul(usable, floor).cumsum(1)
        drawn = torch.searchsorted(bounds, (1 - uniform) * bounds[:, -1:])
        for step, cells in enumerate(drawn.chunk(STEPS_PER_DRAW, 1), number * STEPS_PER_DRAW):
            logits = networks(F.embedding(cells, inputs).float(), F.embedding(cells, colours))
            losses = F.cross_entropy(logits.flatten(0, 1), targets[cells].flatten(), reduction="none")
            (losses.sum() / CELLS_PER_STEP).backward()
            errors.scatter_(1, cells, -torch.expm1(-losses.detach()).view_as(cells))
            for optimizer in optimizers:
                optimizer.step(LR * min(1, (step + 1) / WARMUP_STEPS, 2 * (1 - step / STEPS) + 0.02))
    return networks


def _optimizers(networks: TaskNetworks, encoding: Encoding, recipes: Sequence[Recipe]) -> list[GroupLassoAdam]:
    penalties = torch.tensor([[recipe.penalty] for recipe in recipes])
    by_recipe = zip(*(encoding.costs(recipe.is_causal) for recipe in recipes), strict=True)
    features, scores = (penalties * torch.from_numpy(np.stack(costs)) for costs in by_recipe)
    groups = torch.from_numpy(encoding.groups)
    return [
        GroupLassoAdam(networks.hidden, groups, FEATURE_PENALTY * features, VALUE_PENALTY * features[:, groups]),
        GroupLassoAdam(networks.head, torch.arange(scores.shape[1]), HEAD_PENALTY * scores),
    ]
