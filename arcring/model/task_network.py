"""Small networks that each learn one task alone, and give a cell's colour from that cell's features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arcring.data.augmentation import COLOURS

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
