"""What a benchmark reports: named values, each with its samples and perhaps a target."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from arcring.errors import ArcringError
from arcring.runtime.world import World

FEWEST_ROUNDS = 5  # For a confidence interval.
RESAMPLES = 10_000


class Measurement(NamedTuple):
    name: str
    value: float
    samples: Sequence[float] = ()
    """The value for each round or batch."""
    at_least: float | None = None
    at_most: float | None = None
    interval: tuple[float, float] | None = None
    """The value's 95% confidence interval."""

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"met": self.met}

    def describe(self, width: int) -> str:
        spread = f"({_short(min(self.samples))} to {_short(max(self.samples))})" if len(self.samples) > 1 else ""
        if self.interval is not None:
            spread += f" 95%: {_short(self.interval[0])} to {_short(self.interval[1])}"
        bound = f"at least {self.at_least}" if self.at_least is not None else f"at most {self.at_most}"
        target = "" if self.met is None else f"target {bound}: {'met' if self.met else 'MISSED'}"
        return f"{self.name:<{width}}  {_short(self.value):>9}  {spread:<42}  {target}".rstrip()


def _short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def ratio(
    name: str, numerators: Sequence[float], denominators: Sequence[float], scale: float = 1.0, **target: Any
) -> Measurement:
    """The ratio of the sums, so that a large batch counts for more than a small one."""
    samples = [scale * a / b for a, b in zip(numerators, denominators, strict=True) if b]
    value = scale * sum(numerators) / sum(denominators) if sum(denominators) else 0.0
    interval = None
    if len(samples) == len(numerators) >= FEWEST_ROUNDS:  # The bootstrap draws whole rounds, so pairs stay together.
        drawn = np.random.default_rng(0).integers(len(samples), size=(RESAMPLES, len(samples)))
        values = scale * np.take(numerators, drawn).sum(1) / np.take(denominators, drawn).sum(1)
        interval = float(np.quantile(values, 0.025)), float(np.quantile(values, 0.975))
    return Measurement(name, value, samples, interval=interval, **target)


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
