"""Timing variants of the same work against each other."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from arcring.runtime.world import World

logger = logging.getLogger(__name__)

T = TypeVar("T")
OURS = "arcring"


@dataclass(frozen=True)
class Variant(Generic[T]):
    prepare: Callable[[T], Callable[[], Any]]
    """Given a round's input, returns the work to time."""
    alone: bool = False
    """Runs on rank 0, while the others sleep."""
    all_cores: bool = False
    """Also uses the cores of the node's sleeping ranks."""
    settle: Callable[[], None] = lambda: None
    """Waits for whatever the work left running. This is not timed."""


@dataclass
class Timings:
    seconds: list[float] = field(default_factory=list)
    """The slowest rank's, in each round."""
    results: list[Any] = field(default_factory=list)
    """This rank's. Empty where it took no part."""


def time_variants(
    world: World, variants: Mapping[str, Variant[T]], warm_up: T, rounds: Sequence[T]
) -> dict[str, Timings]:
    """Collective. In each round every variant runs once, and the order rotates from round to round."""
    names, timings = list(variants), {name: Timings() for name in variants}
    for name in names:
        _time_once(world, variants[name], warm_up)
    for number, given in enumerate(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            seconds, results = _time_once(world, variants[name], given)
            timings[name].seconds.append(seconds)
            timings[name].results += results
        times = ", ".join(f"{name} {timings[name].seconds[-1]:.3g} s" for name in names)
        logger.info("round %d of %d: %s", number + 1, len(rounds), times)
    return timings


def _time_once(world: World, variant: Variant[T], given: T) -> tuple[float, list[Any]]:
    work = variant.prepare(given) if world.is_main or not variant.alone else None
    threads = torch.get_num_threads()
    if variant.all_cores and work is not None:
        torch.set_num_threads(threads * world.node_size)
    synchronize(world.device)
    world.largest(0)
    start = time.perf_counter()
    results = [] if work is None else [work()]
    synchronize(world.device)
    seconds = time.perf_counter() - start
    torch.set_num_threads(threads)
    variant.settle()
    return max(world.gather(seconds)), results


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
