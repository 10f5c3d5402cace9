"""Sharding a model over all ranks with FSDP2."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from arcring.attention.layout import split_ranges
from arcring.config.settings import SpeedSettings
from arcring.model.transformer import Transformer
from arcring.runtime.precision import compute_dtype
from arcring.runtime.world import World


def shard(model: Transformer, world: World, speed: SpeedSettings, cpu_offload: bool) -> None:
    """Shard a model that has no storage yet, and give its shards storage."""
    on_gpu = world.device.type == "cuda"
    dtype = compute_dtype(speed.precision, world.device)
    options: dict[str, Any] = {
        "mesh": init_device_mesh(world.device.type, (world.size,)),
        # Casting the inputs would round the rotary tables.
        "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=on_gpu) if cpu_offload else OffloadPolicy(),
    }
    if _size([model]) > speed.fsdp_unit_size:
        for stack in (model.encoder, model.decoder):
            for unit in _units(list(stack), speed.fsdp_unit_size):
                fully_shard(unit, reshard_after_forward=speed.reshard_after_forward, **options)
    fully_shard(model, reshard_after_forward=False, **options)  # Backward needs the root's weights first.
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # Ranks hold parts of one sum, which FSDP would average. Only this pair of settings sums at every size.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
    model.to_empty(device="cpu" if cpu_offload else world.device)


def _size(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def _units(blocks: list[nn.Module], unit_size: int) -> Iterator[list[nn.Module]]:
    """Runs of blocks of about `unit_size` parameters, since each unit costs collectives however small it is."""
    count = min(len(blocks), -(-_size(blocks) // unit_size))
    for part in split_ranges(len(blocks), count) if blocks else ():
        yield blocks[part.start : part.stop]
