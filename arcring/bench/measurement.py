"""Timing variants of the same work against each other, and the figures that a benchmark reports."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from arcring.errors import ArcringError
from arcring.runtime.world import World

logger = logging.getLogger(__name__)

T = TypeVar("T")
OURS = "arcring"
FEWEST_ROUNDS = 5  # For a confidence interval.
RESAMPLES = 10_000


class Measurement(NamedTuple):
    name: str
    value: float
    samples: Sequence[float] = ()
    """The value for each round or batch."""
    interval: tuple[float, float] | None = None
    """The value's 95% confidence interval."""

    def describe(self, width: int) -> str:
        spread = f"({_short(min(self.samples))} to {_short(max(self.samples))})" if len(self.samples) > 1 else ""
        if self.interval is not None:
            spread += f" 95%: {_short(self.interval[0])} to {_short(self.interval[1])}"
        return f"{self.name:<{width}}  {_short(self.value):>9}  {spread}".rstrip()


def _short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def ratio(name: str, numerators: Sequence[float], denominators: Sequence[float], scale: float = 1.0) -> Measurement:
    """The ratio of the sums, so that a large batch counts for more than a small one."""
    samples = [scale * a / b for a, b in zip(numerators, denominators, strict=True) if b]
    value = scale * sum(numerators) / sum(denominators) if sum(denominators) else 0.0
    interval = None
    if len(samples) == len(numerators) >= FEWEST_ROUNDS:  # The bootstrap draws whole rounds, so pairs stay together.
        drawn = np.random.default_rng(0).integers(len(samples), size=(RESAMPLES, len(samples)))
        values = scale * np.take(numerators, drawn).sum(1) / np.take(denominators, drawn).sum(1)
        interval = float(np.quantile(values, 0.025)), float(np.quantile(values, 0.975))
    return Measurement(name, value, samples, interval)


def mean(name: str, samples: Sequence[float]) -> Measurement:
    return Measurement(name, sum(samples) / len(samples), samples)


def agreement(world: World, name: str, differences: Iterable[float], tolerance: float) -> Measurement:
    """Collective. The largest of all ranks' differences between variants. Raises if it exceeds the tolerance."""
    everyone = [each for ours in world.gather(list(differences)) for each in ours]
    if wrong := [each for each in everyone if not each <= tolerance]:
        raise ArcringError(
            f"{name} is {max(wrong):.2g}, but rounding explains only {tolerance:g}. The variants did not compute the "
            "same, so their times are not reported. Run `arcring parity` with the same flags."
        )
    return Measurement(name, max(everyone, default=0.0))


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
    _synchronize(world.device)
    world.largest(0)
    start = time.perf_counter()
    results = [] if work is None else [work()]
    _synchronize(world.device)
    seconds = time.perf_counter() - start
    torch.set_num_threads(threads)
    variant.settle()
    return max(world.gather(seconds)), results


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
