"""The networks, their optimizer, and their training from scratch on the cells of a task's demonstrations."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arcring.data.augmentation import COLOURS, dihedral_transform
from arcring.data.batches import CancelCheck
from arcring.task_networks.cells import DIHEDRALS, OWN, Analysis, Cells, Encoding, answer_cells, written_sources
from arcring.tasks.task import Grid

UNITS = 16
DEVIATION, BIAS_DEVIATION = 0.03, 0.3


class TaskNetworks(nn.Module):
    """`count` independent networks with one hidden layer and a copy head.

    An input is a value of a feature, and is 0 or 1. Input 0 is always 1, as a bias. The head scores each of `copyable`
    colour features and each colour, and a colour's logit is the sum of the scores that name it.
    """

    def __init__(self, count: int, inputs: int, copyable: int, generator: torch.Generator) -> None:
        super().__init__()
        hidden = DEVIATION * torch.randn(count, UNITS, inputs, generator=generator)
        hidden[..., 0] *= BIAS_DEVIATION / DEVIATION
        self.hidden = nn.Parameter(hidden)
        self.head = nn.Parameter(DEVIATION * torch.randn(count, 1 + UNITS, copyable + COLOURS, generator=generator))

    def forward(self, inputs: Tensor, colours: Tensor) -> Tensor:
        """(count, cells, COLOURS) logits, from (count, cells, inputs) and (count, cells, copyable)."""
        return _logits((self.hidden @ inputs.mT).mT, self.head, colours)

    def one_network(self, number: int, active: Tensor, colours: Tensor) -> Tensor:
        """As `forward`, from each cell's list of the inputs that are 1. One past the last input stands for none."""
        table = F.pad(self.hidden[number].T, (0, 0, 0, 1)).contiguous()
        return _logits(F.embedding_bag(active, table, mode="sum"), self.head[number], colours)


def _logits(activations: Tensor, head: Tensor, colours: Tensor) -> Tensor:
    scores = F.pad(activations.relu(), (1, 0), value=1.0) @ head
    # A spare column takes the scores of features that name no colour.
    return F.pad(scores[..., -COLOURS:], (0, 1)).scatter_add(-1, colours.long(), scores[..., :-COLOURS])[..., :-1]


BETAS = 0.9, 0.95
EPSILON = 1e-4
RELIEF = 3.0
"""A group's penalty is divided by 1 plus this times its norm, so that the groups in use are hardly held back."""


class GroupLassoAdam:
    """Proximal Adam with a sparse group lasso, for `weights` of shape (networks, units, columns).

    `groups` has each column's group. The penalties are (networks, groups) on the norm of a group, and
    (networks, columns) on that of a column. A group shares one second moment, and so one step size, which makes its
    shrinkage the exact proximal step.
    """

    def __init__(
        self, weights: Tensor, groups: Tensor, group_penalties: Tensor, column_penalties: Tensor | None = None
    ) -> None:
        self.weights, self._groups, self._steps = weights, groups, 0
        self._group_penalties, self._column_penalties = group_penalties, column_penalties
        self._momentum, self._variance = torch.zeros_like(weights), torch.zeros_like(group_penalties)

    def _by_group(self, columns: Tensor) -> Tensor:
        return torch.zeros_like(self._variance).index_add_(1, self._groups, columns)

    @torch.no_grad()
    def step(self, lr: float) -> None:
        weights, gradient, groups = self.weights, self.weights.grad, self._groups
        assert gradient is not None
        self._steps += 1
        first, second = (1 - beta**self._steps for beta in BETAS)
        self._momentum.lerp_(gradient, 1 - BETAS[0])
        self._variance.lerp_(self._by_group(gradient.square_().mean(1)), 1 - BETAS[1])
        rates = lr / ((self._variance / second).sqrt() + EPSILON)
        column_rates = rates.index_select(1, groups)
        weights.addcmul_(self._momentum, column_rates[:, None], value=-1 / first)

        norms = torch.square(weights, out=gradient).sum(1).sqrt()
        kept = torch.ones_like(norms)
        if self._column_penalties is not None:
            kept = _shrinkage(norms, column_rates * self._column_penalties)
        norms = self._by_group((norms * kept).square()).sqrt()
        kept *= _shrinkage(norms, rates * self._group_penalties / (1 + RELIEF * norms)).index_select(1, groups)
        weights.mul_(kept[:, None])
        weights.grad = None


def _shrinkage(norms: Tensor, thresholds: Tensor) -> Tensor:
    return (1 - thresholds / (norms + 1e-12)).clamp_(min=0)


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
