"""Turning a plain model into one that trains on all ranks: FSDP2, and torch.compile."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from arcring.attention.layout import split_ranges
from arcring.config.settings import Settings
from arcring.errors import UserError
from arcring.model.blocks import Block, Projection
from arcring.model.building import keeps_methods
from arcring.model.transformer import Transformer
from arcring.runtime.device import compute_dtype
from arcring.runtime.world import World


def parallelize(model: nn.Module, settings: Settings, world: World) -> None:
    """Shard `model` in place. Every rank must have built the same one."""
    speed, on_gpu = settings.speed, world.device.type == "cuda"
    _give_scalars_a_dimension(model)
    units = _units(model, speed.fsdp_unit_size)
    if settings.model.model_class is not None:
        _give_every_parameter_a_gradient(model, [block for unit in units for block in unit])
    options: dict[str, Any] = {
        "mesh": init_device_mesh(world.device.type, (world.size,)),
        # Casting the inputs would round the rotary tables.
        "mp_policy": MixedPrecisionPolicy(
            compute_dtype(speed.precision, world.device), reduce_dtype=torch.float32, cast_forward_inputs=False
        ),
        "offload_policy": CPUOffloadPolicy(pin_memory=on_gpu) if settings.launch.cpu_offload else OffloadPolicy(),
    }
    for unit in units:
        fully_shard(unit, reshard_after_forward=speed.reshard_after_forward, **options)
    fully_shard(model, reshard_after_forward=False, **options)  # Backward needs the root's weights first.
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # Ranks hold parts of one sum, which FSDP would average. Only this pair of settings sums at every size.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
    if speed.compile:
        _compile(model)


def _units(model: nn.Module, unit_size: int) -> list[list[nn.Module]]:
    """Runs of blocks of about `unit_size` parameters, since each unit costs collectives however small it is.

    A unit's weights exist only while it runs. So there are units only where each block is known to run once, in order,
    on weights of its own. Any other model is one unit.
    """
    is_stock = keeps_methods(model, Transformer, "forward", "encode", "embed", "logits")
    if not (isinstance(model, Transformer) and is_stock) or _size([model]) <= unit_size:
        return []
    blocks = [*model.encoder, *model.decoder]
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    if any(uses[id(parameter)] > 1 for block in blocks for parameter in block.parameters()):
        return []
    return [unit for stack in (model.encoder, model.decoder) for unit in _split(list(stack), unit_size)]


def _split(blocks: list[nn.Module], unit_size: int) -> Iterator[list[nn.Module]]:
    count = min(len(blocks), -(-_size(blocks) // unit_size))
    for part in split_ranges(len(blocks), count) if count else ():
        yield blocks[part.start : part.stop]


def _size(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def _give_scalars_a_dimension(model: nn.Module) -> None:
    """FSDP cannot shard a scalar. It is stored with the shape (1,), and its module still reads it as a scalar."""
    scalars = [
        (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if parameter.dim() == 0
    ]
    for module, name in scalars:
        parameter = module._parameters[name]
        assert parameter is not None
        parameter.data = parameter.data.view(1)
        module.__class__ = type(type(module).__name__, (type(module),), {name: property(partial(_as_scalar, name))})


def _as_scalar(name: str, module: nn.Module) -> Tensor | None:
    parameter = module._parameters[name]
    return parameter if parameter is None or isinstance(parameter, DTensor) else parameter.view(())


def _give_every_parameter_a_gradient(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """FSDP adds up the gradients that exist, by position. If ranks used different parameters it would mix them up."""

    def attach(names: list[tuple[nn.Module, str]], module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Tensor:
        if not isinstance(output, Tensor):
            raise UserError(f"{type(module).__name__}.forward must return one tensor, not a {type(output).__name__}.")
        sources = [*(owner._parameters[name] for owner, name in names), *inputs]  # Now these are the whole weights.
        return _DependOn.apply(output, *(each for each in sources if isinstance(each, Tensor) and each.requires_grad))

    in_blocks = {module for block in blocks for module in block.modules()}
    for module in (*blocks, model):
        owners = [each for each in module.modules() if module is not model or each not in in_blocks]
        names = [(owner, name) for owner in owners for name, _ in owner.named_parameters(recurse=False)]
        module.register_forward_hook(partial(attach, names))


class _DependOn(torch.autograd.Function):
    """The identity, through which the further arguments get a gradient of zero."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *sources: Tensor) -> Tensor:
        ctx.sources = [(source.shape, source.dtype, source.device) for source in sources]
        return output.clone()  # FSDP loses its hook on a view that is changed in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.sources)


def _compile(model: nn.Module) -> None:
    """Compile the work between attention calls, once for every number of tokens."""
    parts: list[nn.Module] = [module for module in model.modules() if isinstance(module, Projection)]
    parts += [module.feed_forward for module in model.modules() if isinstance(module, Block)]
    for module in parts:
        module.compile(dynamic=True)
    if not parts:  # The graph breaks at each attention call.
        model.forward = torch.compile(model.forward, dynamic=True)
