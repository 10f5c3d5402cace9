"""Timing contenders against each other, and the figures that come of it."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from arcring.errors import ArcringError
from arcring.runtime.world import World

logger = logging.getLogger(__name__)

T = TypeVar("T")
OURS = "arcring"


class Figure(NamedTuple):
    name: str
    value: float
    samples: Sequence[float] = ()
    """The same figure for each round or batch."""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"met": self.met}

    def describe(self, width: int) -> str:
        spread = f"({_short(min(self.samples))} to {_short(max(self.samples))})" if len(self.samples) > 1 else ""
        bound = f"at least {self.at_least}" if self.at_least is not None else f"at most {self.at_most}"
        target = "" if self.met is None else f"target {bound}: {'met' if self.met else 'MISSED'}"
        return f"{self.name:<{width}}  {_short(self.value):>9}  {spread:<22}  {target}".rstrip()


def _short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def ratio(name: str, above: Sequence[float], below: Sequence[float], scale: float = 1.0, **target: Any) -> Figure:
    """The ratio of the sums, so that a large batch counts for more than a small one."""
    samples = [scale * a / b for a, b in zip(above, below, strict=True) if b]
    return Figure(name, scale * sum(above) / sum(below) if sum(below) else 0.0, samples, **target)


def mean(name: str, samples: Sequence[float]) -> Figure:
    return Figure(name, sum(samples) / len(samples), samples)


def agreement(world: World, name: str, differences: Iterable[float], tolerance: float) -> Figure:
    """Collective. A speed is worth nothing unless the contenders computed the same."""
    everyone = [each for ours in world.gather(list(differences)) for each in ours]
    if wrong := [each for each in everyone if not each <= tolerance]:
        raise ArcringError(
            f"{name} is {max(wrong):.2g}, but rounding explains only {tolerance:g}. The contenders did not compute the "
            "same, so there are no figures. Run `arcring parity` with the same flags."
        )
    return Figure(name, max(everyone, default=0.0))


@dataclass(frozen=True)
class Contender(Generic[T]):
    prepare: Callable[[T], Callable[[], Any]]
    """Given a round's input, returns the work to time."""
    alone: bool = False
    """Runs on rank 0, while the others sleep."""
    all_cores: bool = False
    """Takes the threads of the node's sleeping ranks too."""
    settle: Callable[[], None] = lambda: None
    """Ends, off the clock, whatever the work left running."""


@dataclass
class Laps:
    seconds: list[float] = field(default_factory=list)
    """The slowest rank's, in each round."""
    results: list[Any] = field(default_factory=list)
    """This rank's. Empty where it took no part."""


def race(world: World, contenders: Mapping[str, Contender[T]], warm_up: T, rounds: Sequence[T]) -> dict[str, Laps]:
    """Collective. In each round every contender runs once, and the order turns from round to round."""
    names, laps = list(contenders), {name: Laps() for name in contenders}
    for name in names:
        _lap(world, contenders[name], warm_up)
    for number, given in enumerate(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            seconds, results = _lap(world, contenders[name], given)
            laps[name].seconds.append(seconds)
            laps[name].results += results
        times = ", ".join(f"{name} {laps[name].seconds[-1]:.3g} s" for name in names)
        logger.info("round %d of %d: %s", number + 1, len(rounds), times)
    return laps


def _lap(world: World, contender: Contender[T], given: T) -> tuple[float, list[Any]]:
    work = contender.prepare(given) if world.is_main or not contender.alone else None
    threads = torch.get_num_threads()
    if contender.all_cores and work is not None:
        torch.set_num_threads(threads * world.node_size)
    synchronize(world.device)
    world.largest(0)
    start = time.perf_counter()
    results = [] if work is None else [work()]
    synchronize(world.device)
    seconds = time.perf_counter() - start
    torch.set_num_threads(threads)
    contender.settle()
    return max(world.gather(seconds)), results


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
