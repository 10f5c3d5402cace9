"""When a run saves, validates, evaluates and ends, and the measurements of its pace that decide this."""

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median_low
from typing import TYPE_CHECKING, Literal, NamedTuple

from arcring.config.settings import Settings
from arcring.runtime.world import World, cores_per_rank

if TYPE_CHECKING:
    from arcring.training.schedule import Position
    from arcring.training.setup import Setup

logger = logging.getLogger(__name__)

KINDS = ("validation", "evaluation")
TRAINING_PER_MEASUREMENT = 20
"""Under `auto`, each of the two kinds takes at most a twentieth of the training time, so both take under a tenth."""
TASK_NETWORK_CORE_SECONDS = 0.3
UNKNOWN_STEPS = 10**9
"""The length of a new run under --train-minutes until its pace is known. No schedule decays under it."""
LONGEST_MEASUREMENT_S = 30.0
ENOUGH_STEPS = 20


class Cadence(NamedTuple):
    """Every so many epochs, every so many steps, and at the end. An interval of 0 never comes."""

    epochs: int
    steps: int
    is_on: bool
    is_auto: bool = False
    """Whether those before the end are left out when they would take too much of the run."""

    @classmethod
    def of(cls, epochs: int | Literal["auto", "end"], steps: int | None, auto_epochs: int = 1) -> "Cadence":
        if epochs == "auto" and not steps:
            return cls(auto_epochs, 0, is_on=True, is_auto=True)
        return cls(epochs if isinstance(epochs, int) else 0, steps or 0, is_on=bool(epochs or steps))

    @classmethod
    def all_of(cls, settings: Settings) -> tuple["Cadence", "Cadence", "Cadence"]:
        """Those of saving, validation and evaluation."""
        saving, evaluation = settings.saving, settings.evaluation
        return (
            cls.of(saving.save_freq, saving.save_every_steps),
            cls.of(evaluation.eval_freq, evaluation.eval_every_steps),
            cls.of(evaluation.test_epochs, evaluation.test_every_steps, auto_epochs=5),
        )

    def is_due(self, position: "Position") -> bool:
        by_epoch = self.epochs and position.ended_epoch and position.epoch % self.epochs == 0
        return bool(by_epoch or (self.steps and position.step % self.steps == 0))

    def comes_between(self, first: int, last: int, steps_per_epoch: int) -> bool:
        return self.count_between(first, last, steps_per_epoch) > 0

    def count_between(self, first: int, last: int, steps_per_epoch: int) -> int:
        """How often it is due after the steps that lie strictly between these two."""

        def count(every: int) -> int:
            return every and max(0, (last - 1) // every - first // every)

        by_epoch = self.epochs * steps_per_epoch
        return count(by_epoch) + count(self.steps) - count(math.lcm(by_epoch, self.steps))


@dataclass
class Timing:
    """The latest validation or evaluation of a run."""

    step: int
    cost: float
    """Its time as a number of training steps, which still holds roughly when the run moves to another machine."""


class Timetable:
    """What is due after a step, and how much time is left. Rank 0's clock decides for all ranks."""

    def __init__(self, setup: "Setup", world: World) -> None:
        self._settings, self._position, self._schedule = setup.record.settings, setup.position, setup.schedule
        self._world, self._sets = world, setup.eval_sets
        self._saving, *cadences = Cadence.all_of(self._settings)
        self._cadences = {kind: each for kind, each in zip(KINDS, cadences, strict=True) if each.is_on and self._sets}
        self._test_inputs = sum(int(each.tasks.test_counts.sum()) for each in self._sets)
        self._first_step, self._warm_step = setup.position.step, setup.position.step + 1 + self._settings.speed.compile
        self._timed_from = (0, 0.0)
        self._clock = 0.0
        self.timings: dict[str, Timing] = {}

    def restore(self, timings: dict[str, Timing]) -> None:
        """Take over an earlier launch's timings. One after the step that this launch resumes gives only its cost."""
        for kind, each in timings.items():
            self.timings[kind] = each if each.step <= self._first_step else Timing(0, each.cost)

    def what_is_due(self, total_steps: int) -> tuple[bool, list[str]]:
        """Collective. Whether to save now, and which of "validation" and "evaluation" to run."""
        position = self._position
        if not position.step or (position.is_inside_step and position.step < total_steps):
            return False, []
        if position.step >= total_steps:
            return True, list(self._cadences)
        kinds = [kind for kind, cadence in self._cadences.items() if cadence.is_due(position)]
        if any(self._cadences[kind].is_auto for kind in kinds):
            kinds = self._world.on_main(lambda: [kind for kind in kinds if self._has_time_for(kind, total_steps)])
        return self._saving.is_due(position) and not position.bad_steps, kinds

    def _has_time_for(self, kind: str, total_steps: int) -> bool:
        """The training since the last one must pay for this one, and the training that is left for the final one."""
        step, last = self._position.step, self.timings[kind].step if kind in self.timings else 0
        if not self._cadences[kind].is_auto or last == step:  # An earlier launch may have left it half done.
            return True
        return min(step - last, total_steps - step) >= TRAINING_PER_MEASUREMENT * self._cost(kind)

    def _cost(self, kind: str) -> float:
        """In training steps. Until one has been timed, it is guessed from the number of episodes that it runs."""
        if kind in self.timings:
            return self.timings[kind].cost
        one_pass, inference = self._test_inputs / self._schedule.step_size, self._settings.inference
        if kind == "validation":
            return one_pass
        networks = inference.task_networks * sum(len(each.tasks) for each in self._sets)
        cores = self._world.size * cores_per_rank(self._world.node_size) if networks else 1
        networks_s = networks * TASK_NETWORK_CORE_SECONDS / cores
        return one_pass * (2 * inference.views + inference.rescore_views) + networks_s / self.step_seconds

    def start_clock(self) -> None:
        self._clock = time.monotonic()

    def charge(self, kind: str) -> None:
        """Count the time since the last call as this step's `kind`, which may span several sets and launches."""
        step, began, self._clock = self._position.step, self._clock, time.monotonic()
        cost, last = (self._clock - began) / self.step_seconds, self.timings.get(kind)
        if last is not None and last.step == step:
            cost += last.cost
        elif step == self._first_step:  # A launch that was killed may have done most of it.
            cost = max(cost, self._cost(kind))
        self.timings[kind] = Timing(step, cost)

    def step_ended(self) -> None:
        if self._position.step == self._warm_step:
            self._timed_from = (self._position.step, self._position.elapsed_s)

    @property
    def _timed(self) -> tuple[int, float]:
        """This launch's steps after its warm-up, and their seconds."""
        step, elapsed_s = self._timed_from
        return (self._position.step - step, self._position.elapsed_s - elapsed_s) if step else (0, 0.0)

    @property
    def knows_pace(self) -> bool:
        steps, seconds = self._timed
        return steps >= ENOUGH_STEPS or seconds >= 5

    @property
    def step_seconds(self) -> float:
        """The mean of the timed steps, or of the whole run while there are none."""
        steps, seconds = self._timed
        return seconds / steps if steps else self._position.elapsed_s / self._position.step

    def seconds_left(self, total_steps: int) -> float:
        """For the steps to come, and the validations and evaluations after them."""
        step, per_epoch = self._position.step, self._schedule.steps_per_epoch
        if step >= total_steps:
            return 0.0
        work = float(total_steps - step)
        for kind, cadence in self._cadences.items():
            cost, before_the_end = self._cost(kind), cadence.count_between(step, total_steps, per_epoch)
            if cadence.is_auto:
                interval = cadence.epochs * per_epoch
                interval *= max(1, math.ceil(TRAINING_PER_MEASUREMENT * cost / interval))
                before_the_end = max(0, (total_steps - step) // interval - 1)
            work += (before_the_end + 1) * cost
        return work * self.step_seconds


@dataclass
class TimedLength:
    """The length of a run that is given by --train-minutes. Checkpoints store it."""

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
