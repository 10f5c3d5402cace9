"""Proximal Adam with a sparse group lasso, for many small networks at once."""

import torch
from torch import Tensor

BETAS = 0.9, 0.95
EPSILON = 1e-4
RELIEF = 3.0
"""A group's penalty is divided by 1 plus this times its norm, so that the groups in use are hardly held back."""


class GroupLassoAdam:
    """For `weights` of shape (networks, units, columns). `groups` has each column's group.

    The penalties are (networks, groups) on the norm of a group, and (networks, columns) on that of a column. A group
    shares one second moment, and so one step size, which makes its shrinkage the exact proximal step.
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
