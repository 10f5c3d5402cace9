"""Measuring what a step allocates, as a function of the rank's load. Every function here is collective."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from arcring.data.batches import MicroBatch
from arcring.training.dry_run.batches import UpcomingBatches, layer_counts
from arcring.training.trainer import Trainer

StepBytes = Callable[[float], float]
"""The most that a step of this load holds at once, above what the rank holds between steps."""

FEWEST_TOKENS, PROBE_TOKENS = 16, 512  # For each rank.
MMAP_THRESHOLD = 32 << 20
HEAP_FRAGMENTATION = 1.4
"""Batches of changing sizes leave holes in glibc's heap. Larger blocks are mapped one by one, and leave none."""


def one_pass(trainer: Trainer, upcoming: UpcomingBatches, tokens_a_rank: float) -> tuple[MicroBatch, float]:
    """A part of the largest batch, and this rank's load in it."""
    micro = trainer.prepare(upcoming.shrunk(upcoming.largest(), tokens_a_rank * trainer.world.size))
    batch = micro.passes[0]
    load = layer_counts(trainer.settings.model) @ (len(batch.encoder), len(batch.decoder))
    return replace(micro, passes=[batch]), float(load)


def allocations(work: Callable[[], Any]) -> list[int]:
    """The sizes of the CPU tensors that `work` allocates and, as negative numbers, frees, in order."""
    with _without_stderr(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


@contextmanager
def _without_stderr() -> Iterator[None]:
    """The profiler's C++ announces each start and stop, and each freed tensor that is older than the profile."""
    with Path(os.devnull).open("wb") as nowhere, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def replayed(trainer: Trainer, upcoming: UpcomingBatches, update: list[int], least_resident: float) -> StepBytes:
    """On a CPU, where a full batch may take minutes: record a small step's allocations, and scale them up.

    Sizes that a step of almost no tokens has as often belong to the weights, and stay. So do the `update`'s.
    `least_resident` is how far such a step raised the resident size, which also counts what gloo's threads allocate.
    """

    def record(tokens: int) -> tuple[float, list[int]]:
        micro, load = one_pass(trainer, upcoming, tokens)
        sizes = allocations(partial(trainer.accumulate, micro, 0))
        allocations(trainer.model.zero_grad)  # The profiler must see a block freed that it saw allocated.
        return load, sizes

    of_weights, (own_load, sizes) = Counter(record(FEWEST_TOKENS)[1]), record(PROBE_TOKENS)
    counts = Counter(sizes)
    grows = [counts[abs(size)] > of_weights[abs(size)] for size in sizes] + [False] * len(update)
    recorded_load, recorded, growing = max(trainer.world.gather((own_load, sizes + update, grows)))

    def tensors(load: float) -> float:
        scaled = np.array(recorded) * np.where(growing, load / recorded_load, 1)
        in_heap = np.abs(scaled) < MMAP_THRESHOLD
        return HEAP_FRAGMENTATION * (scaled * in_heap).cumsum().max() + (scaled * ~in_heap).cumsum().max()

    unseen = max(0, HEAP_FRAGMENTATION * least_resident - tensors(0))
    # A smaller batch can take more, if its tensors are just small enough for the heap.
    return lambda load: unseen + max(tensors(share * load) for share in (0.75, 0.8, 0.85, 0.9, 0.95, 1))


def climbed(trainer: Trainer, upcoming: UpcomingBatches, room: float, guessed_slope: float) -> StepBytes:
    """On a GPU: take steps of twice the tokens each time, up to the largest batch or while they fit in `room` bytes."""
    world, all_tokens = trainer.world, upcoming.lengths[upcoming.largest()].sum() / trainer.world.size
    loads, peaks, slope = [0], [0], guessed_slope
    for doublings in range(2 + max(0, int(np.log2(all_tokens / FEWEST_TOKENS)))):
        micro, own_load = one_pass(trainer, upcoming, FEWEST_TOKENS << doublings)
        (load,) = world.largest(round(own_load))
        if load < 1.1 * loads[-1]:  # A token budget, or whole episodes, kept the pass as it was.
            continue
        if doublings and peaks[-1] + 1.5 * slope * (load - loads[-1]) > room:
            break
        resting = torch.cuda.memory_allocated(world.device)
        torch.cuda.reset_peak_memory_stats(world.device)
        trainer.accumulate(micro, 0)
        trainer.update(0.0)
        (peak,) = world.largest(torch.cuda.max_memory_allocated(world.device) - resting)
        if doublings:  # While the weights' gradients set the peak, it does not show what more tokens will cost.
            slope = max((peak - peaks[-1]) / (load - loads[-1]), guessed_slope / 2)
        loads.append(load)
        peaks.append(peak)
    return lambda load: float(np.interp(load, loads[1:], peaks[1:])) + slope * max(0, load - loads[-1])
