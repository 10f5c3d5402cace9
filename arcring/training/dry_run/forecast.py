"""What a run will cost on this machine."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from arcring.config.settings import Settings
from arcring.config.values import Values, build, flatten
from arcring.data.batches import Lengths
from arcring.models.family import family_of
from arcring.runtime.device import compute_dtype
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import Topology, World
from arcring.telemetry.machine import MachineMonitor, matmul_peak
from arcring.training.cadence import Cadence, fewest_steps
from arcring.training.capacity import Bytes, capacity
from arcring.training.dry_run.activations import PROBE_TOKENS
from arcring.training.dry_run.advice import find_flags
from arcring.training.dry_run.batches import UpcomingBatches
from arcring.training.dry_run.memory import Memory, Phases
from arcring.training.dry_run.timing import time_steps
from arcring.training.setup import Setup
from arcring.training.trainer import Trainer

ONLY_STEPS = Phases(saves=False, validates=False, evaluates=False)
ASSUMED_PEAK_SHARE = 0.5
"""For the time of a model that is too large to try."""
ADVICE_MARGIN = 1.1


@dataclass(frozen=True)
class Forecast:
    parameters: int
    steps: int
    train_seconds: float
    """Of the steps that are left, without start-up, compilation, saves and evaluations."""
    peak_memory_bytes: int
    """As the last `train` line will log it."""
    memory_needed_bytes: int
    """With the save and the evaluation after that line. Of the host, if that is fuller than the GPU."""
    memory_available_bytes: int
    fits: bool
    flags_to_fit: list[str] | None
    """None if it fits, or if no flags can make it."""
    measured: bool
    """False if the model is too large to try, and the numbers are arithmetic."""


def forecast(
    setup: Setup, upcoming: UpcomingBatches, world: World, topology: Topology, stop_signal: StopSignal
) -> Forecast:
    """Collective."""
    return _Forecaster(setup, upcoming, world, topology, stop_signal).run()


class _Forecaster:
    def __init__(
        self, setup: Setup, upcoming: UpcomingBatches, world: World, topology: Topology, stop_signal: StopSignal
    ) -> None:
        self.stop_signal = stop_signal
        self.setup, self.upcoming, self.world, self.topology = setup, upcoming, world, topology
        self.settings, self.task_rows = setup.record.settings, 1 + len(setup.record.task_keys)
        dtype = compute_dtype(self.settings.speed.precision, world.device)
        upcoming.family.prepare_device(world.device)
        self.peak_flops = min(world.gather(matmul_peak(world.device, dtype)))
        (self.peak_at_start,) = world.largest(int(MachineMonitor(world.device).sample()["memory_peak"]))
        self.parameters, self.available = self._count_parameters(self.settings), capacity(world)
        self.memory = Memory(upcoming, setup.eval_sets, self.settings, world)

    def run(self) -> Forecast:
        measured = self._fits([(PROBE_TOKENS // 2,) * 2] * self.world.size, ONLY_STEPS._replace(saves=True))
        step_s = self._step_seconds(measured)
        steps = self._total_steps(step_s)
        steps_left = max(0, steps - self.setup.position.step)
        count = max(1, math.ceil(steps_left * self.setup.schedule.batches_per_step))
        batches = [self.upcoming.lengths[rows] for rows in self.upcoming.fullest(count)]
        logged = self._peak({}, batches, self._before_the_end(steps, step_s * steps_left)).device
        phases = Phases(*(each.is_on for each in Cadence.all_of(self.settings)))._replace(saves=True)
        pairs = zip(self._peak({}, batches, phases), self.available, strict=True)
        needed, available = map(int, max(pairs, key=lambda pair: pair[0] / pair[1]))
        return Forecast(
            parameters=self.parameters,
            steps=steps,
            train_seconds=step_s * steps_left,
            peak_memory_bytes=max(int(logged), self.peak_at_start),
            memory_needed_bytes=needed,
            memory_available_bytes=available,
            fits=needed <= available,
            flags_to_fit=None if needed <= available else self._flags_to_fit(batches, phases),
            measured=measured,
        )

    def _count_parameters(self, settings: Settings) -> int:
        return family_of(settings).count_parameters(self.task_rows)

    def _peak(self, changes: Values, batches: list[NDArray], phases: Phases) -> Bytes:
        settings = build(flatten(self.settings) | changes)
        parameters = self.parameters if settings.model == self.settings.model else self._count_parameters(settings)
        ring_size = changes.get("ring_size", self.topology.ring_size)
        return self.memory.peak(
            settings, parameters, Topology(self.world.size // ring_size, ring_size), batches, phases
        )

    def _fullness(self, needed: Bytes) -> float:
        return float(max(needed.device / self.available.device, needed.host / self.available.host))

    def _fits(self, lengths: Lengths, phases: Phases = ONLY_STEPS) -> bool:
        """Collective. It is asked before each trial, so a stop is heeded here."""
        self.world.stop_if_asked(self.stop_signal)
        return self._fullness(self._peak({}, [np.array(lengths)], phases)) <= 1

    def _step_seconds(self, measured: bool) -> float:
        if measured:
            trainer = Trainer(self.settings, self.world, self.topology, self.task_rows)
            first_update_s = self.memory.measure_on(trainer, self.available)
            batch_s, update_s = time_steps(trainer, self.upcoming, self._fits, first_update_s)
        else:
            rate = ASSUMED_PEAK_SHARE * self.peak_flops * self.topology.ring_size
            batch_s, update_s = self.upcoming.typical()[0] / rate, 0.0
        return float(batch_s * self.setup.schedule.batches_per_step + update_s)

    def _total_steps(self, step_s: float) -> int:
        position = self.setup.position
        if position.timed_length is None or position.timed_length.is_fixed:
            return self.setup.total_steps
        (length := replace(position.timed_length)).fix(position.step, step_s)
        return max(length.steps, position.step + fewest_steps(self.settings.speed.compile))

    def _before_the_end(self, steps: int, seconds: float) -> Phases:
        """What happens before the last step, and so shows in its `memory_peak`."""
        position, per_epoch = self.setup.position, self.setup.schedule.steps_per_epoch
        phases = Phases(
            *(each.comes_between(position.step, steps, per_epoch) for each in Cadence.all_of(self.settings))
        )
        saves_length = position.timed_length is not None and not position.timed_length.is_fixed
        saves_by_time = 0 < 60 * self.settings.saving.save_every_minutes < seconds
        return phases._replace(saves=phases.saves or saves_length or saves_by_time)

    def _flags_to_fit(self, batches: list[NDArray], phases: Phases) -> list[str] | None:
        is_new = self.setup.resumed is None and self.setup.parent is None
        return find_flags(
            self.settings,
            self.world,
            lambda changes: ADVICE_MARGIN * self._fullness(self._peak(changes, batches, phases)),
            tokens=max(each.sum() for each in batches) // self.world.size,
            can_recompute=self.memory.can_recompute,
            can_shrink=is_new and self.settings.model.model_class is None,
        )
