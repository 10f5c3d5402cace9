"""AdamW, Muon, NorMuon and averaged weights, on a sharded model or a plain one.

The updates run on each rank's local tensors, which spares DTensor's dispatch. All state exists from the start and has a
name, so that saving and loading are plain copies and neither takes a hidden step.
"""

import math
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw

from arcring.config.settings import OptimizerSettings
from arcring.optim.groups import group_parameters
from arcring.optim.muon import SharedOrthogonaliser
from arcring.runtime.device import compute_dtype
from arcring.runtime.world import World, add_up, local

ADAMW_UPDATE_RMS = 0.2
"""Muon's update is scaled to AdamW's typical size, so that one rate serves both."""


def squared_norm(shards: list[Tensor]) -> Tensor:
    """This rank's part of a squared Euclidean norm, as a scalar on the shards' device."""
    norms = torch._foreach_norm([shard for shard in shards if shard.numel()] or [shards[0].new_zeros(1)])
    return torch.stack(norms).double().square().sum()


def gradient_factor(settings: OptimizerSettings, scale: float, norm: float) -> float:
    """What scales a gradient and clips it. `norm` is that of the scaled gradient."""
    return scale * (settings.grad_clip / norm if 0 < settings.grad_clip < norm else 1.0)


def adamw_update(
    weights: list[Tensor],
    gradients: list[Tensor],
    first_moments: list[Tensor],
    second_moments: list[Tensor],
    settings: OptimizerSettings,
    lr: float,
    weight_decay: float,
    number: int,
) -> None:
    """Update `number`, counted from 1, in place."""
    steps = torch.full((len(weights),), number - 1.0, device=weights[0].device).unbind()
    adamw(
        weights,
        gradients,
        first_moments,
        second_moments,
        [],
        list(steps),
        fused=True,
        amsgrad=False,
        beta1=settings.beta1,
        beta2=settings.beta2,
        lr=lr,
        weight_decay=weight_decay,
        eps=settings.epsilon,
        maximize=False,
    )


def shrink_gates(gates: Tensor, settings: OptimizerSettings, lr: float) -> None:
    """L1 shrinkage: the gates of features that a task does not use go to zero, which limits memorising."""
    gates.copy_(F.softshrink(gates, lr * settings.gate_sparsity))


class Optimizer:
    def __init__(
        self,
        model: nn.Module,
        settings: OptimizerSettings,
        world: World,
        precision: str = "auto",
        ignored: Collection[str] = (),
    ) -> None:
        """For a model that is not sharded, `world` is `World(device)`. `ignored` parameters are left to others."""
        self.settings, self.world, self.updates = settings, world, 0
        self.parameters: dict[str, Tensor] = {
            name: each for name, each in model.named_parameters() if name not in ignored
        }
        self._trained = [name for name, parameter in self.parameters.items() if parameter.requires_grad]
        self._kinds = group_parameters(model, self._trained, uses_muon=settings.optimizer != "adamw")
        self._muon = self._kinds.orthogonalised
        self._orthogonalise = SharedOrthogonaliser(
            [self.parameters[name].shape for name in self._muon],
            world,
            compute_dtype(precision, world.device) if world.device.type == "cuda" else torch.float32,
        )
        self.state: dict[str, Tensor] = {}
        for name in self._trained:
            parameter = self.parameters[name]
            for moment in ("momentum",) if name in self._muon else ("exp_avg", "exp_avg_sq"):
                self.state[f"{name}.{moment}"] = torch.zeros_like(
                    parameter, dtype=getattr(torch, settings.optimizer_dtype)
                )
            if name in self._muon and settings.optimizer == "normuon":
                self.state[f"{name}.row_variance"] = torch.zeros_like(parameter.detach()[:, :1]).contiguous()
        self.averaged: dict[str, Tensor] = {}
        if settings.ema_decay:
            self.averaged = {name: self.parameters[name].detach().clone() for name in self._trained}

    @torch.no_grad()
    def gradients(self, names: list[str] | None = None) -> list[Tensor]:
        """This rank's shards, of all trained parameters by default. One that the step did not use has zeros."""
        gradients = []
        for name in self._trained if names is None else names:
            parameter = self.parameters[name]
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(local(parameter.grad))
        return gradients

    @torch.no_grad()
    def weights(self, names: list[str] | None = None) -> list[Tensor]:
        return [local(self.parameters[name]) for name in (self._trained if names is None else names)]

    def norm(self, shards: list[Tensor]) -> float:
        """The Euclidean norm of tensors that are sharded like the weights."""
        return math.sqrt(add_up(squared_norm(shards), self.world).item())

    @torch.no_grad()
    def step(self, lr: float, gradient_scale: float = 1.0, unscaled_norm: float | None = None) -> float:
        """Scale and clip the gradients, update, and drop them. Returns their norm, and skips if that is not finite."""
        gradients = self.gradients()
        norm = gradient_scale * (self.norm(gradients) if unscaled_norm is None else unscaled_norm)
        if math.isfinite(norm):
            torch._foreach_mul_(gradients, gradient_factor(self.settings, gradient_scale, norm))
            self.updates += 1
            embedding_lr = lr * self.settings.embedding_lr_scale
            self._adamw(self._kinds.embeddings, embedding_lr, weight_decay=0.0)
            for gates in self.weights([name for name in self._kinds.embeddings if name.endswith("task_gates")]):
                shrink_gates(gates, self.settings, embedding_lr)
            self._adamw(self._kinds.vectors, lr, weight_decay=0.0)
            self._adamw(self._kinds.others, lr, self.settings.weight_decay)
            if self._muon:
                self._muon_update(lr)
            if self.averaged:
                # The decay starts low, so that the average forgets the initial weights.
                decay = min(self.settings.ema_decay, self.updates / (self.updates + 9))
                torch._foreach_lerp_([local(each) for each in self.averaged.values()], self.weights(), 1 - decay)
        for parameter in self.parameters.values():
            parameter.grad = None
        return norm

    def _moments(self, names: list[str], moment: str) -> list[Tensor]:
        return [local(self.state[f"{name}.{moment}"]) for name in names]

    def _chunks(self, names: list[str]) -> list[list[str]]:
        """Moments kept in 16 bits are widened one tensor at a time, or the memory that they save would be spent."""
        names = [name for name in names if local(self.parameters[name]).numel()]
        return [names] if names and self.settings.optimizer_dtype == "float32" else [[name] for name in names]

    def _keep(self, kept: list[Tensor], widened: list[Tensor]) -> None:
        if self.settings.optimizer_dtype != "float32":
            torch._foreach_copy_(kept, widened)

    def _adamw(self, names: list[str], lr: float, weight_decay: float) -> None:
        for group in self._chunks(names):
            weights = self.weights(group)
            kept = self._moments(group, "exp_avg") + self._moments(group, "exp_avg_sq")
            moments = [each.float() for each in kept]
            first, second = moments[: len(group)], moments[len(group) :]
            adamw_update(weights, self.gradients(group), first, second, self.settings, lr, weight_decay, self.updates)
            self._keep(kept, moments)

    def _muon_update(self, lr: float) -> None:
        settings, gradients, weights = self.settings, self.gradients(self._muon), self.weights(self._muon)
        for group in self._chunks(self._muon):
            kept, ours = self._moments(group, "momentum"), self.gradients(group)
            momenta = [each.float() for each in kept]
            torch._foreach_lerp_(momenta, ours, 1 - settings.muon_momentum)
            torch._foreach_lerp_(ours, momenta, settings.muon_momentum)
            self._keep(kept, momenta)
        updates = self._orthogonalise(gradients)
        if settings.optimizer == "normuon":
            correction = 1 - settings.beta2**self.updates
            variances = self._moments(self._muon, "row_variance")
            torch._foreach_lerp_(variances, [each.square().mean(1, True) for each in updates], 1 - settings.beta2)
            scales = torch._foreach_sqrt(torch._foreach_div(variances, correction))
            torch._foreach_div_(updates, torch._foreach_add(scales, settings.epsilon))
        else:
            torch._foreach_mul_(updates, [max(self.parameters[name].shape) ** 0.5 for name in self._muon])
        torch._foreach_mul_(weights, 1 - lr * settings.weight_decay)
        torch._foreach_add_(weights, updates, alpha=-lr * ADAMW_UPDATE_RMS)
