"""`--train-minutes`: time a run's first steps, and fix its number of steps from them."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median_low

logger = logging.getLogger(__name__)

UNKNOWN_STEPS = 10**9
"""The length of a new run until its pace is known. No schedule decays under it."""
LONGEST_MEASUREMENT_S = 30.0
ENOUGH_STEPS = 20


@dataclass
class TimedLength:
    """The length of a run that is given in minutes. Checkpoints store it."""

    minutes: float
    steps: int = UNKNOWN_STEPS
    """Provisional until `seconds_per_step` is set."""
    seconds_per_step: float | None = None
    spent_s: float = 0.0
    """Training time so far, without warm-up. Kept up to date only while the pace is being measured."""
    measured_s: float = 0.0
    """The part of `spent_s` that has gone into measuring, over all launches."""

    @property
    def is_fixed(self) -> bool:
        return self.seconds_per_step is not None

    def spent_by(self, step: int) -> float:
        if self.seconds_per_step is None:
            return self.spent_s
        return max(self.spent_s, 60 * self.minutes - (self.steps - step) * self.seconds_per_step)

    def fix(self, step: int, seconds_per_step: float) -> None:
        self.seconds_per_step = seconds_per_step
        self.steps = step + max(0, round((60 * self.minutes - self.spent_s) / seconds_per_step))

    def announce(self, warmup_steps: int) -> None:
        logger.info(
            "a step takes %.3g s, so --train-minutes %g is %d steps", self.seconds_per_step, self.minutes, self.steps
        )
        if self.steps < warmup_steps:
            logger.warning("the run ends inside its --warmup-steps %d, so its rate never peaks or decays", warmup_steps)


def timed_length(minutes: float, saved: TimedLength | None, step: int, elapsed_s: float) -> TimedLength:
    """The length of a run that has made `step` steps in `elapsed_s`. Other minutes than `saved` are measured anew."""
    if saved is not None and saved.minutes == minutes:
        length = saved
    else:
        length = TimedLength(minutes, spent_s=elapsed_s if saved is None else saved.spent_by(step))
        if step and length.spent_s:
            length.steps = max(step + 1, round(step * 60 * minutes / length.spent_s))
    if not length.is_fixed and step and length.spent_s >= 60 * minutes:
        length.fix(step, length.spent_s / step)
    return length


def fewest_steps(compiles: bool) -> int:
    """What a launch needs to measure its pace: the steps of warm-up, and two more."""
    return 3 + compiles


class PaceMeter:
    """Watches one launch's steps until it can fix `length`. Ranks that are given the same times decide alike."""

    def __init__(self, length: TimedLength, compiles: bool) -> None:
        self.length, self._compiles = length, compiles
        self._spent_before, self._measured_before = length.spent_s, length.measured_s
        self._steps = 0
        self._samples: deque[tuple[float, int]] = deque(maxlen=200)

    def add(self, step: int, seconds: float, tokens: int) -> None:
        length = self.length
        self._steps += 1
        # The first step allocates and loads kernels. torch.compile runs again in the second, for dynamic shapes.
        if self._steps > 1 + self._compiles:
            self._samples.append((seconds, tokens))
        length.steps = max(length.steps, step + 1)
        if self._compiles and not self._samples:
            return
        pace = steady_seconds(self._samples) if self._samples else seconds
        length.spent_s = self._spent_before + pace * self._steps
        length.measured_s = self._measured_before + pace * self._steps
        allowed_s = 60 * length.minutes - (length.spent_s - length.measured_s)
        needed_s = min(LONGEST_MEASUREMENT_S, allowed_s / 10) if len(self._samples) >= ENOUGH_STEPS else allowed_s / 4
        if self._steps >= fewest_steps(self._compiles) and length.measured_s >= needed_s:
            length.fix(step, pace)


def steady_seconds(samples: Sequence[tuple[float, int]]) -> float:
    """The mean time of steps, each (seconds, tokens). Those far slower than their size explains are left out."""
    usual_s = median_low(seconds for seconds, _ in samples)
    usual_token_s = median_low(seconds / tokens for seconds, tokens in samples)
    return fmean(seconds for seconds, tokens in samples if seconds <= 3 * max(usual_s, usual_token_s * tokens))
