"""LoRA for test-time training. It adapts the linear layers of any family's model, and leaves that model untouched."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

TABLE_NAMES = ("embedding", "task_gates", "task_gains")
ALPHA = 16
"""An adapter's output is scaled by this over its rank, so that one learning rate suits all ranks."""


def tables_of(model: nn.Module) -> set[Tensor]:
    """The parameters in which rows are looked up."""
    modules = [each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    named = {parameter for name, parameter in model.named_parameters() if name.endswith(TABLE_NAMES)}
    return named.union(*(each.parameters() for each in modules))


def add_low_rank(output: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """In one pass over `output`, whose size is what an adapter's time depends on."""
    middle = F.linear(x, down.to(x.dtype)).to(output.dtype).flatten(0, -2) * scale
    return torch.addmm(output.flatten(0, -2), middle, up.to(output.dtype).T).view(output.shape)


class LowRank(nn.Module):
    def __init__(self, inputs: int, outputs: int, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        self.down = nn.Parameter((2 * torch.rand(rank, inputs, generator=generator) - 1) * inputs**-0.5)
        self.up, self.scale = nn.Parameter(torch.zeros(outputs, rank)), ALPHA / rank

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.scale * self.up @ self.down).to(weight.dtype)

    def after_layer(self, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return add_low_rank(output, inputs[0], self.down, self.up, self.scale)


def with_adapter(model: nn.Module, rank: int, dtype: torch.dtype, seed: int) -> nn.Module:
    """A model that shares the weights of `model`, frozen. It trains copies of the tables and an adapter, in `dtype`."""
    tables, generator = tables_of(model), torch.Generator().manual_seed(seed)
    own: dict[int, Any] = {
        id(each): nn.Parameter(each.detach().to(dtype, copy=True))
        if each in tables and each.requires_grad
        else nn.Parameter(each.detach(), requires_grad=False)
        for each in model.parameters()
    }
    adapted = copy.deepcopy(model, own)
    for name, layer in list(adapted.named_modules()):
        is_transposed = hasattr(layer, "nf")  # GPT-2's Conv1D.
        if (isinstance(layer, nn.Linear) or is_transposed) and ".lora_" not in name:  # Not the run's own adapter.
            weight: Any = layer.weight
            inputs, outputs = weight.shape if is_transposed else weight.shape[::-1]
            adapter = LowRank(inputs, outputs, rank, generator).to(weight.device, dtype)
            if is_transposed or type(layer).forward is nn.Linear.forward:
                layer.add_module("adapter", adapter)
                layer.register_forward_hook(adapter.after_layer)
            else:  # Its `forward` does more than the product, so the adapter must go into its weight.
                parametrize.register_parametrization(layer, "weight", adapter)
    return adapted.train(model.training)
