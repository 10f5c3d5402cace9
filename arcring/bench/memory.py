"""`arcring bench memory`: the bytes that torch's allocator hands out during a step. These are counted, not timed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from arcring.attention.kernels import Gradients, Kernel, accumulation_dtype, candidates
from arcring.bench.measurement import Measurement, agreement
from arcring.bench.workload import CommonOptions, Workload, option_changes, trainer_step
from arcring.config.settings import MAX_CONTEXT_PAIRS
from arcring.data.batches import micro_batch
from arcring.data.episodes import Episode
from arcring.errors import UserError
from arcring.optim.step import Learner
from arcring.runtime.world import Topology, World, local
from arcring.tasks.task import Pair
from arcring.training.trainer import Trainer

MIB = 1 << 20
SCRATCH_PER_THREAD = 2 * MIB  # More than the tiles of the CPU's fused kernel, whatever the length.


@dataclass(frozen=True)
class Options(CommonOptions):
    """Peak memory of the fullest rank."""

    repeats: int = 1
    """Times to count each case. The largest count is reported."""
    parts: tuple[Literal["activations", "options"], ...] = ("activations", "options")
    """One long episode by ring size, in zigzag, and by length; and a training step under each memory option."""
    sides: tuple[int, ...] = (15, 30, 60)
    """Grid sides of the long episodes, which have 10 context pairs. 60 gives the encoder 72,000 tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.parts or min(self.sides, default=0) < 1:
            raise UserError("--parts needs at least one part, and --sides at least one side, each from 1.")


def measure(options: Options, workload: Workload) -> Iterator[Measurement]:
    if "activations" in options.parts:
        yield from _by_ring_size(workload, min(options.sides), options.repeats)
        yield from _by_length(workload, sorted(options.sides), options.repeats)
    if "options" in options.parts:
        yield from _options(workload, options.repeats)


def peak_bytes(work: Callable[[], Any], device: torch.device) -> int:
    """The most that `work` has allocated on the device at once, above what was there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with _without_stderr(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), initial=0))


@contextmanager
def _without_stderr() -> Iterator[None]:
    """The profiler's C++ announces each start and stop, and each freed tensor that is older than the profile."""
    with Path(os.devnull).open("wb") as nowhere, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def _by_ring_size(workload: Workload, side: int, repeats: int) -> Iterator[Measurement]:
    workload = workload.changed(max_side=side)
    world, model = workload.world, workload.plain_model(workload.dtype)
    sizes = [size for size in range(1, world.size + 1) if world.size % size == 0]
    with _empty_kernel(workload):
        peaks = {
            size: _episode_peak(workload, model, side, Topology.connect(world, size, "zigzag"), repeats)
            for size in sizes
        }
    title = _title(workload, side)
    yield Measurement(f"{title}: MiB on one rank", peaks[1] / MIB)
    for size in sizes[1:]:
        yield Measurement(f"{title}: all of a ring of {size} against one rank", size * peaks[size] / peaks[1])


def _by_length(workload: Workload, sides: list[int], repeats: int) -> Iterator[Measurement]:
    """With one layer in each stack, since a deep model's longest episode would not fit one rank."""
    workload = workload.changed(max_side=sides[-1], encoder_layers=1, decoder_layers=1)
    model = workload.plain_model(workload.dtype)
    with _empty_kernel(workload):
        peaks = {side: _episode_peak(workload, model, side, Topology(), repeats) for side in sides}
    per_token = {
        side: peak / sum(workload.family.tokenizer.lengths(_long_episode(side))) for side, peak in peaks.items()
    }
    for side in sides:
        title = f"one layer, {_title(workload, side)}"
        yield Measurement(f"{title}: MiB on one rank", peaks[side] / MIB)
        if side != sides[0]:
            growth = per_token[side] / per_token[sides[0]]
            yield Measurement(f"{title}: bytes a token against the shortest", growth)
    if workload.world.device.type == "cpu":
        gap = abs(_episode_peak(workload, model, sides[0], Topology(), repeats) - peaks[sides[0]]) / MIB
        room = torch.get_num_threads() * SCRATCH_PER_THREAD / MIB
        yield agreement(workload.world, "MiB between the real kernel and the counting one", [gap], room)


def _episode_peak(workload: Workload, model: nn.Module, side: int, ring: Topology, repeats: int) -> int:
    """Collective. Forward and backward on the first ring alone, so that the machine holds the episode once."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)  # Not activations, so they must exist before the count.

    def count() -> int:
        micro = micro_batch([_long_episode(side)], workload.family.tokenizer, replace(ring, rings=1))
        learner = Learner(workload.family, model, World(workload.world.device))
        return peak_bytes(partial(learner.backward, micro), workload.world.device)

    ours = max(count() for _ in range(repeats)) if workload.world.rank < ring.ring_size else 0
    return max(workload.world.gather(ours))


def _title(workload: Workload, side: int) -> str:
    return "{:,} + {:,} tokens".format(*workload.family.tokenizer.lengths(_long_episode(side)))


def _long_episode(side: int) -> Episode:
    grid = np.zeros((side, side), np.uint8)
    return Episode([Pair(grid, grid)] * MAX_CONTEXT_PAIRS, range(1, MAX_CONTEXT_PAIRS + 1), grid, grid)


def _options(workload: Workload, repeats: int) -> Iterator[Measurement]:
    [episodes] = workload.batches(1)
    for name, changes in {"the settings given": {}, **option_changes(workload.settings)}.items():
        trainer = workload.trainer(**changes)
        trainer_step(trainer, [_long_episode(1)])()
        with _empty_kernel(workload):
            step = max(peak_bytes(trainer_step(trainer, episodes), workload.world.device) for _ in range(repeats))
        yield Measurement(f"{name}: MiB at rest", max(workload.world.gather(_resting_bytes(trainer))) / MIB)
        yield Measurement(f"{name}: MiB more in a step", max(workload.world.gather(step)) / MIB)


@torch.no_grad()
def _resting_bytes(trainer: Trainer) -> int:
    shards = map(local, trainer.tensors().values())
    return sum(shard.nbytes for shard in shards if shard.device.type == trainer.world.device.type)


@contextmanager
def _empty_kernel(workload: Workload) -> Iterator[None]:
    """On the CPU, where a long episode takes many minutes, a kernel that allocates its results and computes nothing."""

    def forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return q.new_zeros(q.shape), q.new_zeros(q.shape[:2], dtype=accumulation_dtype(q.dtype))

    def backward(_dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Gradients:
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)

    device = workload.world.device
    kernels = candidates(device, workload.dtype, workload.settings.model.head_dim) if device.type == "cpu" else []
    kernels.insert(0, Kernel("counting", forward, backward))
    try:
        yield
    finally:
        del kernels[0]
