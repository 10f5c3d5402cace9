"""Which episodes make each step, how many steps a run has, and how far it has come."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from arcring.config.settings import TrainingSettings
from arcring.optim.metrics import Metrics
from arcring.training.cadence import TimedLength


class EpisodeRange(NamedTuple):
    """A micro-batch, as a range of episode numbers."""

    start: int
    stop: int
    ends_step: bool
    ends_epoch: bool


@dataclass(frozen=True)
class BatchSchedule:
    """Epoch E, from 0, has the episodes from E * `tasks`. No step reaches over an epoch's end."""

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
        """The mean number of micro-batches. An epoch's last step may be short."""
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
    """The next episode. Beyond `step_start` in the middle of an accumulation."""
    updates: int = 0
    """Steps that were not skipped."""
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
    timed_length: TimedLength | None = None
    """Set while --train-minutes gives the run's length."""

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
    """The value of --rewind that goes back to `step` once more."""
    values = (str(step), *(f"{step}:{attempt}" for attempt in range(2, len(used) + 2)))
    return next(value for value in values if value not in used)
