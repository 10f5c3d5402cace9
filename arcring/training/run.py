"""The state of a run, and the operations that the loop calls. Every rank makes the same calls in the same order."""

import logging
import math
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NoReturn

from arcring.attention.check import check_kernels
from arcring.checkpoint import Lease, Saver
from arcring.data.batches import MicroBatch
from arcring.errors import ArcringError
from arcring.files import user_path
from arcring.optim.metrics import Metrics
from arcring.optim.schedule import learning_rate
from arcring.runtime.device import compute_dtype, configure_arithmetic
from arcring.runtime.interruption import on_all_interruptibly
from arcring.runtime.stopping import SECONDS_TO_EXIT, Reason, Stopped, StopSignal
from arcring.runtime.world import Topology, World
from arcring.telemetry.console import phase
from arcring.telemetry.trackers import CLOSE_SECONDS
from arcring.training.best import judge
from arcring.training.cadence import PaceMeter, Timetable
from arcring.training.divergence import Divergence
from arcring.training.evaluation import Evaluator
from arcring.training.reporter import Reporter, introduce
from arcring.training.schedule import EpisodeRange
from arcring.training.setup import Setup
from arcring.training.trainer import Trainer

logger = logging.getLogger(__name__)

SLOW_DISK_BYTES_PER_SECOND = 100e6


class Run:
    def __init__(
        self,
        setup: Setup,
        run_dir: Path,
        world: World,
        topology: Topology,
        stop_signal: StopSignal,
        lease: Lease | None,
    ) -> None:
        self.record, self.position, self.total_steps = setup.record, setup.position, setup.total_steps
        self.sampler, self.schedule, self.settings = setup.sampler, setup.schedule, setup.record.settings
        self.run_dir, self.world, self.stop_signal = run_dir, world, stop_signal
        settings, saving = self.settings, self.settings.saving
        introduce(setup, run_dir)
        with phase("check the kernels"):
            configure_arithmetic(settings.speed, world.device)
            check_kernels(world.device, compute_dtype(settings.speed.precision, world.device), settings.model.head_dim)
        world.stop_if_asked(stop_signal)
        interruptibly = partial(on_all_interruptibly, world, stop_signal)
        with phase("build the model"):
            weights = interruptibly(lambda: list(setup.parent_weights())) if setup.parent is not None else None
            self.trainer = Trainer(settings, world, topology, 1 + len(self.record.task_keys), weights, stop_signal)
            self._divergence, self._has_diverged = Divergence(self.trainer.optimizer), False
        world.stop_if_asked(stop_signal)
        if (resumed := setup.resumed) is not None:
            with phase("load the checkpoint"):
                interruptibly(lambda: self.trainer.load(resumed, with_gradients=self.position.is_inside_step))
                self.trainer.optimizer.updates = self.position.updates
                self._divergence.began_ruined = self._divergence.weight_norm() > self._divergence.largest_norm
        parent = None if settings.launch.init_from is None else user_path(settings.launch.init_from)
        self.saver = Saver(
            run_dir,
            lease,
            keep_last=saving.keep_last,
            keep_every=saving.keep_every,
            background=saving.background_save,
            timeout=world.timeout,
            spared=None if parent is None else parent.parent.resolve() / parent.name,
            trained_on=self.record.trained_on_bytes if world.is_main else b"",
        )
        self.evaluator = Evaluator(self.record, setup.eval_sets, self.sampler.corpus, world, topology, stop_signal)
        self.timetable = Timetable(setup, world)
        self.reporter = world.on_all(lambda: Reporter(setup, run_dir, self.trainer, self.timetable, lease))
        self._saved_cursor = self.position.cursor
        self._saved_at = self._batch_began = time.monotonic()
        self._longest_batch_s = 0.0
        self._step_began_s = self.position.elapsed_s
        timed = self.position.timed_length
        self._pace = None if timed is None else PaceMeter(timed, settings.speed.compile)
        state_bytes = 4 * sum(tensor.numel() for tensor in self.trainer.tensors().values())
        self._seconds_to_stop = SECONDS_TO_EXIT + 2 * state_bytes / world.size / SLOW_DISK_BYTES_PER_SECOND
        if settings.logging.tensorboard or settings.logging.wandb_project:
            self._seconds_to_stop += CLOSE_SECONDS
        stop_signal.reserve = self._seconds_to_stop

    def heed_requests(self) -> None:
        """Between micro-batches: agree on whether to stop, and on whether it is time to save."""
        minutes = self.settings.saving.save_every_minutes
        overdue = 0 < minutes * 60 <= time.monotonic() - self._saved_at and not self.position.bad_steps
        self.stop_signal.reserve = self._seconds_to_stop + 1.5 * self._longest_batch_s
        reason, save, failed = self.world.largest(self.stop_signal.reason(), overdue, self.saver.failed)
        if failed:
            self.saver.wait()
        if reason:
            raise Stopped(Reason(reason))
        if save:
            self.save()
        self._batch_began = time.monotonic()

    def accumulate(self, span: EpisodeRange, micro: MicroBatch) -> None:
        self.trainer.accumulate(micro, span.start)
        self.reporter.count_work(micro)
        self.position.cursor = span.stop
        if not span.ends_step:
            self._count_time()

    def update(self, span: EpisodeRange) -> None:
        position, settings = self.position, self.settings
        epochs_done = position.step_start // self.schedule.tasks
        position.step, position.epoch, position.ended_epoch = position.step + 1, epochs_done + 1, span.ends_epoch
        position.lr = learning_rate(settings.optim, position.step, self.total_steps, epochs_done)
        with self.reporter.watching_update():
            metrics, grad_norm = self.trainer.update(position.lr, position.step_totals)
        position.updates = self.trainer.optimizer.updates
        position.step_start = position.cursor = position.epoch * self.schedule.tasks if span.ends_epoch else span.stop
        position.step_totals = Metrics()
        position.tokens += metrics.tokens
        position.bad_steps = 0 if math.isfinite(grad_norm) else position.bad_steps + 1
        if not position.bad_steps:
            position.epoch_totals += metrics
        self._count_time()
        fixed_length = self._measure_pace(metrics.tokens)
        self.reporter.step(metrics, grad_norm)
        if span.ends_epoch:
            self.reporter.write("epoch", **position.epoch_totals.as_logged())
            position.epoch_totals = Metrics()
        if position.bad_steps >= settings.training.max_bad_steps:
            self._fail(
                f"the gradient was not finite in {position.bad_steps} steps in a row, up to step {position.step}."
            )
        if fixed_length and not position.bad_steps:
            self.save()  # So that a kill cannot lose the length.

    def _fail(self, cause: str) -> NoReturn:
        self.saver.wait()
        if compute_dtype(self.settings.speed.precision, self.world.device).itemsize < 4:
            cause += " If the rate is not the cause, --precision float32 may help."
        way_back = partial(self._divergence.way_back, self.run_dir, self.position, self.record.config_values.get("lr"))
        raise ArcringError(f"{cause} {self.world.on_main(way_back)}")

    def _measure_pace(self, tokens: int) -> bool:
        """Under --train-minutes, time the step that has just ended. Returns whether that fixed the run's length."""
        if self._pace is None or (length := self._pace.length).is_fixed:
            return False
        (microseconds,) = self.world.largest(math.ceil(1e6 * (self.position.elapsed_s - self._step_began_s)))
        self._pace.add(self.position.step, microseconds / 1e6, tokens)
        self.total_steps, self._step_began_s = length.steps, self.position.elapsed_s
        if length.is_fixed:
            length.announce(self.settings.optim.warmup_steps)
            self.reporter.set_total_steps(length.steps)
        return length.is_fixed

    def _count_time(self) -> None:
        seconds = time.monotonic() - self._batch_began
        self.position.elapsed_s += seconds
        self._longest_batch_s = max(seconds, 0.98 * self._longest_batch_s)

    def do_what_is_due(self) -> None:
        """Save, validate and evaluate after a step. What the log shows as done is not done again."""
        save, kinds = self.timetable.what_is_due(self.total_steps)
        if save:
            self.save()
        if kinds:
            self._measure(kinds)
            if self.settings.saving.keep_best is not None:
                self._keep_if_best()

    def _measure(self, kinds: list[str]) -> None:
        wanted = [(kind, each.name) for kind in kinds for each in self.evaluator.sets]
        missing = self.world.on_main(lambda: [each for each in wanted if not self.reporter.find(*each)])
        if missing:
            averaged = self.settings.inference.use_ema and bool(self.trainer.optimizer.averaged)
            with self.reporter.measuring([kind for kind, _ in missing]) as log:
                weights = self.trainer.whole_weights(averaged)
                self.evaluator.measure(weights, averaged, self.position.step, missing, log)

    def _keep_if_best(self) -> None:
        self.saver.wait()  # The link `best` must have reached the last best.
        first_set, find = self.evaluator.sets[0], self.reporter.find
        if fields := self.world.on_main(lambda: judge(self.settings, self.position, first_set, self.run_dir, find)):
            vars(self.position).update(fields)
            self.save(best=True)

    def save(self, best: bool = False) -> None:
        position, optimizer = self.position, self.trainer.optimizer
        if position.cursor == self._saved_cursor and not best:
            return
        if position.is_inside_step:
            position.step_totals += self.trainer.metrics.take()
        if position.is_inside_step and not math.isfinite(optimizer.norm(optimizer.gradients())):
            position, tensors = position.rewound(), self.trainer.tensors(gradients=False)
        else:
            tensors = self.trainer.tensors()
        if not math.isfinite(norm := self._divergence.weight_norm()):
            self._fail(f"the weights overflowed by step {position.step} and were not saved.")
        had_diverged, self._has_diverged = self._has_diverged, norm > self._divergence.largest_norm
        if self._has_diverged and not had_diverged:
            logger.warning(
                "the weights have diverged by step %d (norm %.3g). Earlier checkpoints are kept for --rewind.",
                *(position.step, norm),
            )
        self.reporter.sync()
        state = self.record.state(asdict(position))
        self.saver.save(
            tensors, state, step=position.step, epoch=position.epoch, best=best, diverged=self._has_diverged
        )
        self._saved_cursor, self._saved_at = self.position.cursor, time.monotonic()
