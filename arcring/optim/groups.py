"""Which rule updates which parameter."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from arcring.models.adapter import tables_of

logger = logging.getLogger(__name__)


class ParameterGroups(NamedTuple):
    """The names of the trained parameters."""

    embeddings: list[str]
    """Lookup tables: AdamW at their own rate, without decay."""
    vectors: list[str]
    """Gains, biases and scalars: AdamW without decay."""
    orthogonalised: list[str]
    """With Muon, the matrices of the blocks."""
    others: list[str]
    """AdamW with decay."""


def group_parameters(model: nn.Module, names: Iterable[str], uses_muon: bool) -> ParameterGroups:
    """A block is a member of an `nn.ModuleList`."""
    in_tables = tables_of(model)
    in_blocks = {
        each for module in model.modules() if isinstance(module, nn.ModuleList) for each in module.parameters()
    }
    groups = ParameterGroups([], [], [], [])
    parameters = dict(model.named_parameters())
    for name in names:
        parameter = parameters[name]
        if parameter in in_tables:
            groups.embeddings.append(name)
        elif parameter.dim() < 2:
            groups.vectors.append(name)
        elif uses_muon and parameter.dim() == 2 and parameter in in_blocks:
            groups.orthogonalised.append(name)
        else:
            groups.others.append(name)
    if uses_muon and not groups.orthogonalised:
        logger.warning("Muon updates the matrices in a model's nn.ModuleList. This one has none, so AdamW does all.")
    return groups
