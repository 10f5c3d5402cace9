"""The training loop, and the state of a run that it works on. Every rank makes the same calls in the same order."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from arcring.checkpoint import Lease, Saver
from arcring.data.batches import MicroBatch
from arcring.errors import ArcringError
from arcring.optim.metrics import Metrics
from arcring.optim.optimizer import squared_norm
from arcring.optim.schedule import learning_rate
from arcring.runtime.stopping import SECONDS_TO_EXIT, Reason, Stopped, Watcher
from arcring.runtime.world import Topology, World, add_up
from arcring.telemetry.console import activity, phase
from arcring.telemetry.trackers import CLOSE_SECONDS
from arcring.training.best import judge, method
from arcring.training.evaluation import Evaluator
from arcring.training.reporter import Reporter
from arcring.training.schedule import EpisodeRange, PaceMeter, Position, Timetable
from arcring.training.setup import Setup
from arcring.training.trainer import Trainer

logger = logging.getLogger(__name__)

SLOW_DISK_BYTES_PER_SECOND = 100e6
LONG_MICRO_BATCH_S = 1.0
MOST_GROWTH = 10.0
"""Weights have diverged once their root mean square is over this, and also over this many times its initial value."""
WAY_BACK = (
    "Lower --lr, or whichever setting of the optimizer is extreme, and go back with --rewind STEP. STEP is 0, or a "
    "step from before the trouble that `arcring checkpoints` lists. In bfloat16, --precision float32 may also help."
)


def train(run: "Run") -> None:
    """Train to the end, or raise Stopped once the ranks agree to stop. Either way the last state goes to the saver."""
    try:
        run.do_what_is_due()  # A resumed run may have been stopped in an evaluation.
        spans = run.schedule.spans(run.position.step_start, run.position.cursor)
        with run.reporter.bar, run.trainer.batches(run.sampler, spans) as batches, _profiler(run) as profiler:
            while run.position.step < run.total_steps:
                run.heed_requests()
                with run.trainer.timer("data"):
                    span, micro = next(batches)
                run.accumulate(span, micro)
                if span.ends_step:
                    run.update(span)
                    run.do_what_is_due()
                if profiler is not None:
                    profiler.step()
    except Stopped:
        run.save()
        raise
    run.save()


class Run:
    """The weights, the optimizer's state and the saver change only in the watcher's `uninterrupted` sections.

    So at any other moment the watcher can save the last finished step, however long the work under way takes.
    """

    def __init__(
        self,
        setup: Setup,
        run_dir: Path,
        world: World,
        topology: Topology,
        watcher: Watcher,
        saver: Saver,
        lease: Lease | None,
    ) -> None:
        self.record, self.position, self.total_steps = setup.record, setup.position, setup.total_steps
        self.sampler, self.schedule, self.settings = setup.sampler, setup.schedule, setup.record.settings
        self.run_dir, self.world, self.watcher, self.saver = run_dir, world, watcher, saver
        self.stop_signal = stop_signal = watcher.stop_signal
        settings, topology = self.settings, replace(topology, token_work=self.record.token_work)
        with phase("build the model"):
            # A grid model is built whole, with rows for this run's tasks. A pretrained one may be too large for that.
            weights = setup.parent_weights() if setup.parent and not settings.model.pretrained else None
            self.trainer = Trainer(settings, world, topology, 1 + len(self.record.task_keys), weights)
            if weights is None and setup.parent and setup.parent.shapes:
                self.trainer.load_weights(setup.parent, settings.inference.use_ema)
            count = sum(parameter.numel() for parameter in self.trainer.optimizer.parameters.values())
            self._largest_norm = MOST_GROWTH * max(math.sqrt(count), self._weight_norm(world))
        if setup.resumed is not None:
            with phase("load the checkpoint"):
                self.trainer.load(setup.resumed, with_gradients=self.position.is_inside_step)
                self.trainer.optimizer.updates = self.position.updates
        self.evaluator = Evaluator(self.record, setup.eval_sets, self.sampler.corpus, world, topology, stop_signal)
        self.timetable = Timetable(setup, world)
        self.reporter = world.on_all(lambda: Reporter(setup, run_dir, self.trainer, self.timetable, lease))
        self._saved_cursor, self._has_diverged = self.position.cursor, False
        self._saved_at = self._batch_began = time.monotonic()
        self._longest_batch_s = 0.0
        self._step_began_s = self.position.elapsed_s
        timed = self.position.timed_length
        self._pace = None if timed is None else PaceMeter(timed, settings.speed.compile)
        tensors = self.trainer.tensors()
        self._buffer_names = [name for name, _ in self.trainer.model.named_buffers() if f"model.{name}" in tensors]
        self._note_finished_step()
        state_bytes = 4 * sum(tensor.numel() for tensor in tensors.values())
        stop_signal.reserve = SECONDS_TO_EXIT + 2 * state_bytes / world.size / SLOW_DISK_BYTES_PER_SECOND
        if settings.logging.tensorboard or settings.logging.wandb_project:
            stop_signal.reserve += CLOSE_SECONDS

    def heed_requests(self) -> None:
        """Between micro-batches: agree on whether to stop, and on whether it is time to save."""
        minutes = self.settings.saving.save_every_minutes
        overdue = 0 < minutes * 60 <= time.monotonic() - self._saved_at and not self.position.bad_steps
        ours = self.stop_signal.reason(ahead=1.5 * self._longest_batch_s)
        reason, save, failed = self.world.largest(ours, overdue, self.saver.failed)
        if failed:
            with self.watcher.uninterrupted():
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
        # The update waits for the GPU. Unless steps are known to be short, wait here, where a stop can abandon it.
        if self.world.device.type == "cuda" and not 0 < self._longest_batch_s < LONG_MICRO_BATCH_S:
            torch.cuda.current_stream().synchronize()
        with self.watcher.uninterrupted():
            self._update(span)
            self._note_finished_step()

    def _note_finished_step(self) -> None:
        """Keep what `save_finished_step` needs. Unlike the weights, a model's buffers may change in a forward pass."""
        model = self.trainer.model
        self._buffers = {f"model.{name}": model.get_buffer(name).detach().clone() for name in self._buffer_names}
        self._step_on_gpu = torch.cuda.current_stream().record_event() if self.world.device.type == "cuda" else None

    def _update(self, span: EpisodeRange) -> None:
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
            self.save()  # A kill would otherwise lose the length that has just been fixed.

    def _fail(self, cause: str) -> NoReturn:
        self.saver.wait()
        raise ArcringError(f"{cause} {WAY_BACK}")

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
        step, fingerprints = self.position.step, {each.name: each.tasks.fingerprint for each in self.evaluator.sets}
        wanted = [(kind, name) for kind in kinds for name in fingerprints]
        missing = self.world.on_main(lambda: [each for each in wanted if not self.reporter.find(*each)])
        seconds, began = dict.fromkeys(kinds, 0.0), time.monotonic()

        def log(kind: str, name: str, **metrics: Any) -> None:
            seconds[kind] += time.monotonic() - began - sum(seconds.values())  # The time since the last line.
            how = {"fingerprint": fingerprints[name], "method": method(self.settings, kind)}
            self.reporter.write(kind, name=name, **metrics, **how)

        if missing:
            averaged = self.settings.inference.use_ema and bool(self.trainer.optimizer.averaged)
            with activity(f"{' and '.join(kinds)} at step {step}"):
                self.evaluator.measure(self.trainer.whole_weights(averaged), averaged, step, missing, log)
        with self.watcher.uninterrupted():  # The position must not change while the watcher saves it.
            for kind in kinds:
                self.timetable.measurement_ended(kind, seconds[kind])

    def _keep_if_best(self) -> None:
        first_set, find = self.evaluator.sets[0], self.reporter.find
        with self.watcher.uninterrupted():
            self.saver.wait()  # `judge` reads the link `best`, which the save under way may move.
            if fields := self.world.on_main(lambda: judge(self.settings, self.position, first_set, self.run_dir, find)):
                vars(self.position).update(fields)
                self.save(best=True)

    def save(self, best: bool = False) -> None:
        """Call this between micro-batches. In the middle of a step, the gradients so far are saved too."""
        position, optimizer = self.position, self.trainer.optimizer
        if position.cursor == self._saved_cursor and not best:
            return
        if position.is_inside_step:
            position.step_totals += self.trainer.metrics.take()
        if position.is_inside_step and not math.isfinite(optimizer.norm(optimizer.gradients())):
            position, tensors = position.rewound(), self.trainer.tensors(gradients=False)
        else:
            tensors = self.trainer.tensors()
        with self.watcher.uninterrupted():
            self._write(position, tensors, self.world, best)

    def save_finished_step(self) -> None:
        """The watcher calls this while the loop is still busy, so it uses neither the loop's groups nor its stream."""
        if self.position.step_start <= self._saved_cursor:
            return
        with ExitStack() as stack:
            if self._step_on_gpu is not None:
                stream = torch.cuda.Stream()
                stream.wait_event(self._step_on_gpu)
                stack.enter_context(torch.cuda.stream(stream))
            tensors = self.trainer.tensors(gradients=False) | self._buffers
            self._write(self.position.rewound(), tensors, self.watcher.world)

    def _write(self, position: Position, tensors: dict[str, Tensor], world: World, best: bool = False) -> None:
        if not math.isfinite(norm := self._weight_norm(world)):
            self._fail(f"the weights overflowed by step {position.step} and were not saved.")
        had_diverged, self._has_diverged = self._has_diverged, norm > self._largest_norm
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

    def _weight_norm(self, world: World) -> float:
        return math.sqrt(add_up(squared_norm(self.trainer.optimizer.weights()), world).item())


@contextmanager
def _profiler(run: Run) -> Iterator[torch.profiler.profile | None]:
    """Under --profile, write a trace of this launch's second to fourth micro-batch."""
    if not run.settings.launch.profile:
        yield None
        return
    path = run.run_dir / "profile" / f"rank{run.world.rank}.json"
    path.parent.mkdir(exist_ok=True)

    def write(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(path))
        logger.info("wrote the profiler's trace to %s", path)

    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
        yield profiler
