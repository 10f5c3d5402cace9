"""The batch schedule: which episodes make each step, and how many steps a run has."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from arcring.config.settings import TrainingSettings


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
