"""Which episodes make each step, how far a run has come, and when it saves, validates, evaluates and ends."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median_low
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from arcring.config.settings import Settings, TrainingSettings
from arcring.optim.metrics import Metrics
from arcring.runtime.world import World, cores_per_rank

if TYPE_CHECKING:
    from arcring.training.setup import Setup

logger = logging.getLogger(__name__)

KINDS = ("validation", "evaluation")
TRAINING_PER_MEASUREMENT = 20
"""Under `auto`, each of the two kinds takes at most a twentieth of the training time, so both take under a tenth."""
TASK_NETWORK_CORE_SECONDS = 0.3
UNKNOWN_STEPS = 10**9
"""The length of a new run under --train-minutes until its pace is known. It keeps the rate from decaying."""
LONGEST_MEASUREMENT_S = 30.0
ENOUGH_STEPS = 20


class EpisodeRange(NamedTuple):
    """A micro-batch, as a range of episode numbers."""

    start: int
    stop: int
    ends_step: bool
    ends_epoch: bool


@dataclass(frozen=True)
class BatchSchedule:
    """Epoch E, counted from 0, begins with episode E * `tasks`. No step reaches over an epoch's end."""

    settings: TrainingSettings
    tasks: int

    @property
    def step_size(self) -> int:
        accumulation = self.settings.grad_accum
        return self.tasks if accumulation == "epoch" else min(self.tasks, accumulation * self.settings.batch_size)

    @property
    def epoch_size(self) -> int:
        return min(self.tasks, (self.settings.steps_per_epoch or self.tasks) * self.step_size)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.epoch_size // self.step_size)

    @property
    def batches_per_step(self) -> float:
        """The mean number of micro-batches in a step. An epoch's last step may be short."""
        (full_steps, rest), size = divmod(self.epoch_size, self.step_size), self.settings.batch_size
        return (full_steps * math.ceil(self.step_size / size) + math.ceil(rest / size)) / self.steps_per_epoch

    def spans(self, step_start: int, cursor: int) -> Iterator[EpisodeRange]:
        """The micro-batches from `cursor` on, inside a step that began at `step_start`."""
        while True:
            epoch_start = step_start - step_start % self.tasks
            epoch_stop = epoch_start + self.epoch_size
            # After a resume with smaller steps or epochs, the one under way may already be past its end.
            step_stop = max(min(step_start + self.step_size, epoch_stop), cursor + 1)
            ends_epoch = step_stop >= epoch_stop
            for start in range(cursor, step_stop, self.settings.batch_size):
                stop = min(start + self.settings.batch_size, step_stop)
                yield EpisodeRange(start, stop, stop == step_stop, stop == step_stop and ends_epoch)
            step_start = cursor = epoch_start + self.tasks if ends_epoch else step_stop

    def total_steps(self, step: int, step_start: int, tokens_per_episode: float) -> int:
        """The length of a run that has made `step` steps, and whose next step begins at `step_start`."""
        if self.settings.steps is not None:
            return self.settings.steps
        if self.settings.train_tokens is not None:
            return math.ceil(self.settings.train_tokens / (tokens_per_episode * self.epoch_size) * self.steps_per_epoch)
        epoch, place = divmod(step_start, self.tasks)
        if epoch >= self.settings.epochs:
            return step
        in_this_epoch = max(1, -(-(self.epoch_size - place) // self.step_size))
        return step + in_this_epoch + (self.settings.epochs - epoch - 1) * self.steps_per_epoch


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    epoch: int = 0
    """The epoch of the last step, counted from 1."""
    ended_epoch: bool = False
    step_start: int = 0
    """The first episode of the next step."""
    cursor: int = 0
    """The next episode. In the middle of an accumulation it is greater than `step_start`."""
    updates: int = 0
    """The number of steps that were not skipped."""
    bad_steps: int = 0
    lr: float = 0.0
    tokens: int = 0
    elapsed_s: float = 0.0
    step_totals: Metrics = field(default_factory=Metrics)
    epoch_totals: Metrics = field(default_factory=Metrics)
    best: dict[str, float] = field(default_factory=dict)
    """The best value so far of the metric that --keep-best names, under `SET/METRIC`."""
    best_on: str | None = None
    """The fingerprint of the tasks on which that was measured."""
    best_method: str | None = None
    """The checksum of the settings under which it was measured."""
    rewinds: list[str] = field(default_factory=list)
    """The values of --rewind that the run has acted on."""
    timed_length: "TimedLength | None" = None
    """Set while --train-minutes gives the run's length."""
    measured: dict[str, tuple[int, float]] = field(default_factory=dict)
    """For validation and for evaluation: the step at which it last ran, and its duration in training steps."""

    @property
    def is_inside_step(self) -> bool:
        """Whether gradients have been accumulated and not yet applied."""
        return self.cursor > self.step_start

    def rewound(self) -> "Position":
        """The position before the accumulation under way."""
        return replace(self, cursor=self.step_start, step_totals=Metrics())

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Position":
        nested: dict[str, Any] = {name: Metrics(**values[name]) for name in ("step_totals", "epoch_totals")}
        if timed := values.get("timed_length"):
            nested["timed_length"] = TimedLength(**timed)
        return cls(**values | nested)


def unused_rewind(step: int, used: list[str]) -> str:
    """A value of --rewind, such as `500:2`, that goes back to `step` and has not been used yet."""
    values = (str(step), *(f"{step}:{attempt}" for attempt in range(2, len(used) + 2)))
    return next(value for value in values if value not in used)


class Cadence(NamedTuple):
    """Something that happens every so many epochs, every so many steps, and at the end. An interval of 0 is off."""

    epochs: int
    steps: int
    is_on: bool
    is_auto: bool = False
    """Whether it is skipped, except at the end, when it would take too much of the run's time."""

    @classmethod
    def of(cls, epochs: int | Literal["auto", "end"], steps: int | None, auto_epochs: int = 1) -> "Cadence":
        if epochs == "auto" and not steps:
            return cls(auto_epochs, 0, is_on=True, is_auto=True)
        return cls(epochs if isinstance(epochs, int) else 0, steps or 0, is_on=bool(epochs or steps))

    @classmethod
    def all_of(cls, settings: Settings) -> tuple["Cadence", "Cadence", "Cadence"]:
        """The cadences of saving, validation and evaluation."""
        saving, evaluation = settings.saving, settings.evaluation
        return (
            cls.of(saving.save_freq, saving.save_every_steps),
            cls.of(evaluation.eval_freq, evaluation.eval_every_steps),
            cls.of(evaluation.test_epochs, evaluation.test_every_steps, auto_epochs=5),
        )

    def is_due(self, position: Position) -> bool:
        by_epoch = self.epochs and position.ended_epoch and position.epoch % self.epochs == 0
        return bool(by_epoch or (self.steps and position.step % self.steps == 0))

    def count_between(self, first: int, last: int, steps_per_epoch: int) -> int:
        """How often it is due after step `first` and before step `last`."""

        def count(every: int) -> int:
            return every and max(0, (last - 1) // every - first // every)

        by_epoch = self.epochs * steps_per_epoch
        return count(by_epoch) + count(self.steps) - count(math.lcm(by_epoch, self.steps))


class Timetable:
    """What is due after a step, and how much time is left. Rank 0's clock decides for all ranks."""

    def __init__(self, setup: "Setup", world: World) -> None:
        self._settings, self._position, self._schedule = setup.record.settings, setup.position, setup.schedule
        self._world, self._sets = world, setup.eval_sets
        self._saving, *cadences = Cadence.all_of(self._settings)
        self._cadences = {kind: each for kind, each in zip(KINDS, cadences, strict=True) if each.is_on and self._sets}
        self._test_inputs = sum(int(each.tasks.test_counts.sum()) for each in self._sets)
        self._cores = world.size * cores_per_rank(world.node_size)
        self._first_step, self._timed_steps, self._timed_s = setup.position.step, 0, 0.0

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
        """Under `auto`, a measurement needs enough training since the previous one, and enough before the final one."""
        step, (last, _) = self._position.step, self._position.measured.get(kind, (0, 0))
        if not self._cadences[kind].is_auto or last == step:  # Still due, as --keep-best may not have seen it.
            return True
        return min(step - last, total_steps - step) >= TRAINING_PER_MEASUREMENT * self._cost(kind)

    def _cost(self, kind: str) -> float:
        """The time of one validation or evaluation, in training steps. It is a guess until one has been timed."""
        if kind in self._position.measured:
            return self._position.measured[kind][1]
        one_pass, inference = self._test_inputs / self._schedule.step_size, self._settings.inference
        if kind == "validation":
            return one_pass
        networks = inference.task_networks * sum(len(each.tasks) for each in self._sets)
        networks_s = networks * TASK_NETWORK_CORE_SECONDS / self._cores
        return one_pass * (2 * inference.views + inference.rescore_views) + networks_s / self.step_seconds

    def measurement_ended(self, kind: str, seconds: float) -> None:
        step, cost = self._position.step, seconds / self.step_seconds
        # At the step that this launch resumed from, an earlier launch may have done most of the work.
        self._position.measured[kind] = (step, max(cost, self._cost(kind)) if step == self._first_step else cost)

    def step_ended(self, seconds: float) -> None:
        if self._position.step > self._first_step + warm_up_steps(self._settings.speed.compile):
            self._timed_steps, self._timed_s = self._timed_steps + 1, self._timed_s + seconds

    @property
    def knows_pace(self) -> bool:
        return self._timed_steps >= ENOUGH_STEPS or self._timed_s >= 5

    @property
    def step_seconds(self) -> float:
        """The mean of this launch's steps after its warm-up, or of the whole run's while there are none."""
        return self._timed_s / self._timed_steps if self._timed_s else self._position.elapsed_s / self._position.step

    def seconds_left(self, total_steps: int) -> float:
        """The time of the steps to come, with their validations and evaluations."""
        step, per_epoch = self._position.step, self._schedule.steps_per_epoch
        if step >= total_steps:
            return 0.0
        work = float(total_steps - step)
        for kind, cadence in self._cadences.items():
            cost = self._cost(kind)
            before_the_end = cadence.count_between(step, total_steps, per_epoch) * cost
            most = (total_steps - step) / TRAINING_PER_MEASUREMENT if cadence.is_auto else math.inf
            work += min(before_the_end + cost, max(most, cost))
        return work * self.step_seconds


@dataclass
class TimedLength:
    """The length of a run that is given by --train-minutes. Checkpoints store it."""

    minutes: float
    steps: int = UNKNOWN_STEPS
    """This is an estimate until `seconds_per_step` is set."""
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
    """The length of a run that has made `step` steps in `elapsed_s`. If the minutes change, it is measured anew."""
    if saved is not None and saved.minutes == minutes:
        length = saved
    else:
        length = TimedLength(minutes, spent_s=elapsed_s if saved is None else saved.spent_by(step))
        if step and length.spent_s:
            length.steps = max(step + 1, round(step * 60 * minutes / length.spent_s))
    if not length.is_fixed and step and length.spent_s >= 60 * minutes:
        length.fix(step, length.spent_s / step)
    return length


def warm_up_steps(compiles: bool) -> int:
    """A launch's first step allocates and loads kernels. torch.compile runs again in the second, for dynamic shapes."""
    return 1 + compiles


def fewest_steps(compiles: bool) -> int:
    """The number of steps that a launch needs to measure its pace."""
    return warm_up_steps(compiles) + 2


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
        if self._steps > warm_up_steps(self._compiles):
            self._samples.append((seconds, tokens))
        length.steps = max(length.steps, step + 1)
        if self._compiles and not self._samples:
            return
        pace = steady_seconds(self._samples) if self._samples else seconds
        length.spent_s = self._spent_before + pace * self._steps
        length.measured_s = self._measured_before + pace * self._steps
        # Measuring takes a tenth of the run's time, or up to a quarter while there are too few steps to go by.
        allowed_s = 60 * length.minutes - (length.spent_s - length.measured_s)
        needed_s = min(LONGEST_MEASUREMENT_S, allowed_s / 10) if len(self._samples) >= ENOUGH_STEPS else allowed_s / 4
        if self._steps >= fewest_steps(self._compiles) and length.measured_s >= needed_s:
            length.fix(step, pace)


def steady_seconds(samples: Sequence[tuple[float, int]]) -> float:
    """The mean time of steps given as (seconds, tokens), without those that are far too slow for their size."""
    usual_s = median_low(seconds for seconds, _ in samples)
    usual_token_s = median_low(seconds / tokens for seconds, tokens in samples)
    return fmean(seconds for seconds, tokens in samples if seconds <= 3 * max(usual_s, usual_token_s * tokens))
