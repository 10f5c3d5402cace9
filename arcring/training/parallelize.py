"""Turning a plain model into one that trains on all ranks, with FSDP2."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from arcring.models.family import Family
from arcring.runtime.device import compute_dtype
from arcring.runtime.world import World


def parallelize(model: nn.Module, family: Family, world: World) -> None:
    """Shard `model` in place. Every rank must have built the same one."""
    settings, speed, on_gpu = family.settings, family.settings.speed, world.device.type == "cuda"
    _give_scalars_a_dimension(model)
    units = family.fsdp_units(model)
    if settings.model.model_class is not None:
        _give_every_parameter_a_gradient(model, [block for unit in units for block in unit])
    assert world.group is not None
    dtype = compute_dtype(speed.precision, world.device)
    # Weights that never change need not be gathered for each step, if there is room to hold them whole.
    whole = set() if speed.reshard_after_forward else set(map(model.get_parameter, family.base_weights(model)))
    for parameter in whole:
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to(world.device, dtype), False))
    options: dict[str, Any] = {
        "mesh": DeviceMesh.from_group(world.group, world.device.type),
        # Casting the inputs would round the rotary tables.
        "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "ignored_params": whole,
        "offload_policy": CPUOffloadPolicy(pin_memory=on_gpu) if settings.launch.cpu_offload else OffloadPolicy(),
    }
    for unit in units:
        _widen(unit)
        fully_shard(unit, reshard_after_forward=speed.reshard_after_forward, **options)
    _widen([model])
    fully_shard(model, reshard_after_forward=False, **options)  # Backward needs the root's weights first.
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # FSDP averages gradients, but we need their sum. Only this pair of settings sums at every world size.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            if not on_gpu:
                module.set_custom_all_gather(cast(Any, _GlooAllGather()))
                module.set_custom_reduce_scatter(cast(Any, _GlooReduceScatter()))
                # These do not overlap with arithmetic, so gathering the next unit early would only take memory.
                module.set_modules_to_backward_prefetch([module])
    if speed.compile:
        family.compile(model)


class _GlooAllGather:
    """Each rank's part already lies in the output. gloo's own all-gather would copy all parts twice more."""

    allocate = staticmethod(torch.empty)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        parts = enumerate(output_tensor.chunk(group.size()))
        for work in [dist.broadcast(part, group=group, group_src=rank, async_op=True) for rank, part in parts]:
            work.wait()
        return work  # Without one, FSDP keeps the output until the next unit has been gathered.


class _GlooReduceScatter:
    """gloo's own is an all-reduce of a copy, which sends twice as much."""

    allocate = staticmethod(torch.empty)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        dist.all_to_all_single(parts := torch.empty_like(input_tensor), input_tensor, group=group)
        torch.sum(parts.view(group.size(), -1), 0, out=output_tensor)


def _widen(modules: Sequence[nn.Module]) -> None:
    """Trained weights are kept in float32. Converting a unit at a time keeps the rest of the model in its files."""
    for parameter in (each for module in modules for each in module.parameters()):
        if parameter.requires_grad and parameter.dtype != torch.float32:
            parameter.data = parameter.data.float()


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

    def attach(names: list[tuple[nn.Module, str]], module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        sources = [*(owner._parameters[name] for owner, name in names), *inputs]  # Now these are the whole weights.
        sources = [each for each in sources if isinstance(each, Tensor) and each.requires_grad]
        return tree_map_only(Tensor, lambda each: _DependOn.apply(each, *sources), output)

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
