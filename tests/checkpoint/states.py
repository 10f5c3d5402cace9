"""States to save, whose values tell the step, and a way to save them without ranks of our own."""

from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from arcring.checkpoint import Saver

SHARDED = {
    "model.uneven": ((7, 3), torch.float32),
    "model.one_row": ((1, 4), torch.float32),
    "model.no_rows": ((0, 4), torch.float32),
    "model.gain": ((5,), torch.float32),
    "model.convolution": ((2, 3, 3, 3), torch.float32),
    "ema.gain": ((5,), torch.float32),
    "ema.uneven": ((7, 3), torch.float32),
    "optimizer.cube": ((4, 2, 3), torch.float64),
    "optimizer.half": ((5,), torch.bfloat16),
}
REPLICATED = {
    "optimizer.step": ((), torch.int64),
    "model.mask": ((3, 5), torch.bool),
    "model.counts": ((4,), torch.int32),
    "model.scale": ((), torch.float32),
    "model.empty": ((0,), torch.int64),
    "model.no_columns": ((3, 0), torch.float32),
}


def whole_state(step):
    generator = torch.Generator().manual_seed(step)
    return {
        name: (torch.randn(shape, generator=generator, dtype=torch.float64) * 100).clamp(min=-50).add(50).to(dtype)
        for name, (shape, dtype) in (SHARDED | REPLICATED).items()
    }


def averaged_weights(step):
    """Only two of the model's tensors have an average."""
    state = whole_state(step)
    weights = {name.removeprefix("model."): tensor for name, tensor in state.items() if name.startswith("model.")}
    return weights | {"uneven": state["ema.uneven"], "gain": state["ema.gain"]}


def sharded_state(step):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None) if name in SHARDED else tensor
        for name, tensor in whole_state(step).items()
    }


def assert_same(actual, expected):
    def local(tensors):
        return {name: each.to_local() if isinstance(each, DTensor) else each for name, each in tensors.items()}

    torch.testing.assert_close(local(actual), local(expected), rtol=0, atol=0)


def assert_holds(checkpoint, step):
    assert (checkpoint.step, checkpoint.state["progress"]) == (step, {"step": step})
    assert_same(checkpoint.read(""), whole_state(step))


def make_saver(run_dir, lease=None, **options):
    defaults = {"keep_last": -1, "keep_every": None, "background": True, "timeout": timedelta(seconds=60)}
    return Saver(run_dir, lease, **defaults | options)


def save(saver, step, best=False, tensors=None):
    state = {"settings": {"width": 3}, "progress": {"step": step}}
    saver.save(tensors or sharded_state(step), state, step=step, epoch=step // 2, best=best)


@contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def save_steps(run_dir, steps, best=(), lease=None, **options):
    with one_rank():
        saver = make_saver(run_dir, lease, **options)
        for step in steps:
            save(saver, step, step in best, whole_state(step))
        saver.close()


def folder(run_dir, number, suffix=""):
    return run_dir / f"AtomicDirectory_checkpoint_{number}{suffix}"


def numbers(run_dir):
    return sorted(path.name.removeprefix("AtomicDirectory_checkpoint_") for path in run_dir.glob("AtomicDirectory_*"))


def flip_bit(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    path.write_bytes(content)
