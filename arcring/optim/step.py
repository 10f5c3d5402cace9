"""The step that training, validation, adaptation and the benchmarks share: forward, loss, backward and update."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from arcring.config.plugins import load_plugin
from arcring.data.batches import Batch, MicroBatch
from arcring.errors import UserError
from arcring.models.family import Family
from arcring.optim.metrics import Metrics, MetricsAccumulator
from arcring.optim.optimizer import Optimizer, squared_norm
from arcring.runtime.world import World


class Learner:
    """A model, sharded or not. Its gradients are those of the summed loss until `update` divides them."""

    optimizer: Optimizer
    """Set by whoever trains. Validation needs none."""

    def __init__(self, family: Family, model: nn.Module, world: World, dtype: torch.dtype | None = None) -> None:
        """`dtype` is as for `Family.logits`."""
        self.family, self.settings, self.model, self.world, self.dtype = family, family.settings, model, world, dtype
        self.metrics = MetricsAccumulator(world)
        self._timed: Callable[[str], AbstractContextManager[object]] = nullcontext

    def losses(self, micro: MicroBatch) -> Iterator[Tensor]:
        """For each forward pass, the loss summed over this rank's target tokens. Metrics are recorded on the way."""
        self.metrics.begin(micro)
        for batch in micro.passes:
            with self._timed("forward"):
                loss = self._summed_loss(batch.to(self.world.device))
            yield loss

    def _summed_loss(self, batch: Batch) -> Tensor:
        """A model with several outputs has the mean of their losses."""
        name = self.settings.training.loss
        outputs = self.family.logits(self.model, batch.encoder, batch.decoder, batch.attention(), self.dtype)
        targets, *outputs = (each.index_select(0, batch.target_rows) for each in (batch.targets, *outputs))
        terms: dict[str, Tensor] = {}
        for number, logits in enumerate(outputs, 1):
            if name is None or not len(targets):  # A rank without targets has no terms, but takes part in backward.
                own = {"cross_entropy": logits.logsumexp(1) - logits.gather(1, targets[:, None])[:, 0]}
            else:
                own = _user_terms(name, logits, targets, batch.decoder.index_select(0, batch.target_rows))
            terms |= own if len(outputs) == 1 else {f"{key}_{number}": own[key] / len(outputs) for key in own}
        losses = torch.stack(list(terms.values())).sum(0)
        self.metrics.add(batch, outputs[-1], losses, terms if len(targets) and (name or len(terms) > 1) else {})
        return losses.sum()

    def backward(self, micro: MicroBatch) -> None:
        """Add a micro-batch's gradients."""
        for loss in self.losses(micro):
            with self._timed("backward"):
                loss.backward()

    def update(self, lr: float, earlier: Metrics = Metrics()) -> tuple[Metrics, float]:
        """End a step. Returns its metrics and the mean loss's gradient norm. If that is not finite, nothing changes.

        `earlier` are metrics taken in the middle of the step. Only here does the host wait for the device.
        """
        with self._timed("optimizer"):
            metrics, squares = self.metrics.take_with(self._squared_norm())
            metrics = earlier + metrics
            return metrics, self._apply(lr, 1 / metrics.target_tokens, math.sqrt(squares))

    def _squared_norm(self) -> Tensor:
        return squared_norm(self.optimizer.gradients())

    def _apply(self, lr: float, scale: float, unscaled_norm: float) -> float:
        return self.optimizer.step(lr, scale, unscaled_norm)


def _user_terms(name: str, logits: Tensor, targets: Tensor, tokens: Tensor) -> dict[str, Tensor]:
    terms = load_plugin("loss", name)(logits, targets, tokens)
    if not isinstance(terms, Mapping) or not terms or not all(isinstance(key, str) for key in terms):
        raise UserError(f"--loss {name} must return its terms by name, such as {{'cross_entropy': values}}.")
    for key, values in terms.items():
        # A mean over one rank's tokens would give a gradient that depends on how they are shared out.
        if not isinstance(values, Tensor) or values.shape != targets.shape:
            found = f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise UserError(
                f"--loss {name} gives {found} for {key!r}, but must give one value for each of its {len(targets)} "
                'tokens. Use reduction="none": arcring takes the mean over all ranks.'
            )
    if torch.is_grad_enabled() and not any(values.requires_grad for values in terms.values()):
        raise UserError(f"--loss {name} has no term that depends on the logits, so there is nothing to train.")
    return {key: terms[key].to(logits.dtype) for key in sorted(terms)}
