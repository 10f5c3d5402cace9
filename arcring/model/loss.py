"""The training loss: cross-entropy, or the user's own terms."""

from collections.abc import Mapping

import torch
from torch import Tensor

from arcring.config.plugins import load_plugin
from arcring.config.settings import Settings
from arcring.data.augmentation import COLOURS
from arcring.data.batches import Batch
from arcring.data.tokenizer import NO_TARGET
from arcring.errors import UserError


def loss_terms(settings: Settings, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Each term of the loss by name, summed over the batch's target tokens. The loss is the sum of the terms."""
    name, expected = settings.training.loss, (len(batch.targets), COLOURS + settings.model.max_side)
    if settings.model.model_class is not None and logits.shape != expected:
        raise UserError(
            f"--model-class {settings.model.model_class} gives logits of the shape {tuple(logits.shape)}, but must "
            f"give {expected}: a row for each decoder token, and a column for each of Tokenizer.symbols."
        )
    if name is None:
        chosen = logits.gather(1, batch.targets.clamp(min=0)[:, None])[:, 0]
        return {"cross_entropy": (logits.logsumexp(1) - chosen).where(batch.targets != NO_TARGET, 0).sum()}
    logits, targets, tokens = (
        each.index_select(0, batch.target_rows) for each in (logits, batch.targets, batch.decoder)
    )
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
    return {key: terms[key].sum(dtype=logits.dtype) for key in sorted(terms)}
