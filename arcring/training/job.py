"""One launch of `arcring.train` or call of `arcring.fit`, from joining the ranks to the run's last status."""

import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from arcring.checkpoint import Lease, Saver, folder
from arcring.checkpoint.recovery import own_manifests
from arcring.config.request import Request
from arcring.errors import ArcringError, UserError
from arcring.files import require_writable, user_path
from arcring.runtime.device import preserved_process
from arcring.runtime.failures import explain
from arcring.runtime.program import is_main_process
from arcring.runtime.stopping import SECONDS_TO_EXIT, SIGNALS, Background, Reason, Stopped, StopSignal, Watcher
from arcring.runtime.world import Topology, World, abort_groups, join_world
from arcring.telemetry.console import configure_logging, phase
from arcring.telemetry.records import log_event, write_status
from arcring.training import preflight
from arcring.training.dry_run import print_plan
from arcring.training.evaluation import evaluate_checkpoint, own_scores
from arcring.training.reporter import introduce
from arcring.training.run import Run, train
from arcring.training.setup import Setup, find_parent, find_start, keep_aside, prepare, results_folder, run_folder

logger = logging.getLogger(__name__)

SECONDS_FOR_LAST_SAVE = 20.0
SECONDS_TO_UNWIND = 2.0
SECONDS_BETWEEN_INTERRUPTS = 2.0
"""Two interrupts within this time count as one Ctrl-C, since torchrun forwards the one that the terminal also sent."""

_one_at_a_time = threading.Lock()  # The default process group and torch's settings belong to the whole process.


@dataclass(frozen=True)
class Result:
    """How a job ended."""

    state: str
    """As in status.json: "finished", "preempted" or "stopped". A dry run is "planned"."""
    step: int
    run_dir: Path
    scores: dict[str, dict[str, Any]]
    """The job's own latest scores.json of each of its evaluation sets, by the set's name."""


def run_job(request: Request, stop_signal: StopSignal) -> Result:
    launch = request.launch
    if launch.checkpoint is not None and not launch.eval_only:
        raise UserError("--checkpoint goes with --eval-only. To train from its weights use --init-from.")
    if launch.eval_only and (launch.init_from is not None or launch.dry_run):
        raise UserError("--eval-only goes with neither --init-from nor --dry-run. Name the weights with --checkpoint.")
    stop_signal.time_limit, stop_signal.reserve = launch.time_limit, SECONDS_TO_EXIT
    with ExitStack() as stack:
        with phase("join the ranks"):
            world = stack.enter_context(join_world(launch.device, launch.timeout, launch.threads, stop_signal))
            job = Job(request, world, stop_signal)
        stack.enter_context(torch.random.fork_rng([world.device] if world.device.type == "cuda" else []))
        preflight.warn_of_gpu_preset(launch, world.device)
        return job.plan() if launch.dry_run else job.evaluate() if launch.eval_only else job.train()


class Job:
    """The work runs in a thread and uses the groups of `work_world`. The calling thread watches it through `world`."""

    def __init__(self, request: Request, work_world: World, stop_signal: StopSignal) -> None:
        self.request, self.launch, self.stop_signal = request, request.launch, stop_signal
        self.run_dir, self.results_dir = run_folder(self.launch), results_folder(self.launch)
        self.topology = Topology.connect(work_world, self.launch.ring_size, self.launch.layout)
        self.work_world, self.world = work_world, work_world.with_own_control()
        self.lease = Lease(self.run_dir) if self.world.is_main else None
        self._run: Run | None = None

    @contextmanager
    def _watching(self, grace: float | None = None) -> Iterator[Watcher]:
        watcher = Watcher(self.world, self.stop_signal, grace=grace)
        try:
            yield watcher
        finally:
            if watcher.abandoned and watcher.thread is not None:  # The work may be waiting for a rank that has left.
                abort_groups([self.work_world.control, self.work_world.group, self.topology.group])
                watcher.thread.join(SECONDS_TO_UNWIND)

    def plan(self) -> Result:
        try:
            if (self.request.config_values | self.request.flags).get("compile"):
                self._require_compiler()
            with self._watching(grace=0) as watcher:
                watcher.run_in_thread(
                    lambda: print_plan(self.request, self.work_world, self.topology, self.stop_signal)
                )
        except Stopped as stop:
            logger.warning("the dry run was %s by %s", stop.reason.state, stop.reason)
            return Result(stop.reason.state, 0, self.run_dir, {})
        return Result("planned", 0, self.run_dir, {})

    def evaluate(self) -> Result:
        try:
            with self._watching() as watcher:
                reason, step, scores = watcher.run_in_thread(
                    lambda: evaluate_checkpoint(self.request, self.work_world, self.topology, self.stop_signal)
                )
        except Stopped as stop:
            reason, step, scores = stop.reason, 0, {}
            logger.info("%s by %s before the evaluation was complete", reason.state, reason)
        return Result(reason.state, step, self.run_dir, scores)

    def train(self) -> Result:
        self.world.on_main(lambda: preflight.require_vacant(self.run_dir, self.launch))
        absent = [path for path in (self.run_dir, *self.run_dir.parents) if not os.path.lexists(path)]
        try:
            self._lock()
            return self._train_locked()
        except Stopped as stop:
            logger.info("%s by %s while waiting for the lock on %s", stop.reason.state, stop.reason, self.run_dir)
            return Result(stop.reason.state, 0, self.run_dir, {})
        finally:
            if self.lease is not None:
                self.lease.release()
                with suppress(OSError):  # A launch that was refused leaves no new, empty folder.
                    for path in absent:
                        path.rmdir()

    def _lock(self) -> None:
        """A watcher keeps the ranks in touch meanwhile, since a dead job's lock may outlast --timeout."""
        watcher = Watcher(self.world, self.stop_signal)

        def acquire() -> None:
            if self.lease is not None and not self.lease.acquire(lambda: bool(watcher.reason)):
                raise Stopped(watcher.reason)

        watcher.run(acquire)
        self.stop_signal.stop_file = self.run_dir / preflight.STOP_FILE if self.world.is_main else None

    def _train_locked(self) -> Result:
        try:
            setup = self._prepare()
        except Stopped as stop:
            step = self.world.on_main(lambda: next((each["step"] for _, each in own_manifests(self.run_dir)), 0))
            self._record_end(stop.reason, step)
            return Result(stop.reason.state, step, self.run_dir, {})
        reason = Reason.NONE
        if self.world.on_main(lambda: setup.has_finished):
            logger.info(
                "the run in %s has finished, at step %d. Raise --steps, --epochs or --train-minutes to extend it, "
                "score it again with --eval-only%s, or give another --out-dir to begin anew.",
                *(self.run_dir, setup.position.step, " in place of --init-from" if self.launch.init_from else ""),
            )
        else:
            reason = self._run_steps(setup)
        return Result(reason.state, setup.position.step, self.run_dir, self.world.on_main(lambda: own_scores(setup)))

    def _prepare(self) -> Setup:
        """Find where the run starts and load its data. Nothing is moved aside until every check has passed."""
        world, run_dir, stop_signal = self.world, self.run_dir, self.stop_signal
        preflight.require_usable_folder(run_dir, world)
        with phase("find a checkpoint"):
            start = world.on_main_unless_stopped(
                lambda: find_start(run_dir, self.lease, self.launch.rewind), stop_signal
            )
            parent = world.on_main_unless_stopped(lambda: find_parent(self.request, not start.is_anew), stop_signal)
        with phase("load the data"):
            setup = world.on_all_unless_stopped(
                lambda: prepare(self.request, start.checkpoint, parent, start.is_anew), stop_signal
            )
        if world.on_main(lambda: setup.has_finished):
            return setup
        introduce(setup, run_dir)
        world.on_main(lambda: preflight.require_vacant_for(setup, run_dir, world.size))
        if self.launch.results_dir:
            world.on_main(lambda: require_writable(self.results_dir, "--results-dir"))
        if setup.record.settings.speed.compile:
            self._require_compiler()
        world.stop_if_asked(stop_signal)
        world.on_main(lambda: keep_aside(run_dir, start))
        if start.rewinds is not None:
            setup.position.rewinds = start.rewinds
            if not world.on_main((run_dir / folder.BEST).is_symlink):  # The best checkpoint up to that step is gone.
                setup.position.best = {}
        return setup

    def _require_compiler(self) -> None:
        self.world.on_all_unless_stopped(lambda: preflight.require_compiler(self.world.device), self.stop_signal)

    def _run_steps(self, setup: Setup) -> Reason:
        """Returns what stopped the run, or `Reason.NONE`."""
        position, event = setup.position, "resume" if setup.resumed else "start"
        saver, reason = self._saver(setup), Reason.NONE

        def work() -> None:
            self._run = Run(setup, self.run_dir, self.work_world, self.topology, watcher, saver, self.lease)
            train(self._run)

        with ExitStack() as stack:
            stack.callback(lambda: self._run.reporter.close() if self._run else None)
            watcher = stack.enter_context(self._watching())
            try:
                self.world.on_main(lambda: self._record("running", event, position.step, world_size=self.world.size))
                try:
                    watcher.run_in_thread(work, rescue=lambda: self._run.save_finished_step() if self._run else None)
                except Stopped as stop:
                    reason = stop.reason
                saver.close()
            except BaseException as error:
                saver.let_finish(SECONDS_FOR_LAST_SAVE)  # An evaluation starts just after a save, and may fail at once.
                with suppress(ArcringError):  # The disk may be full, or the folder another job's by now.
                    self._record("failed", "failed", position.step, error=str(explain(error) or repr(error)))
                raise
            self._record_end(reason, position.step)
        return reason

    def _saver(self, setup: Setup) -> Saver:
        """This makes a process group, so it must not run in work that may be abandoned on only some ranks."""
        saving, launch = setup.record.settings.saving, self.launch
        parent = None if launch.init_from is None else user_path(launch.init_from)
        return Saver(
            self.run_dir,
            self.lease,
            keep_last=saving.keep_last,
            keep_every=saving.keep_every,
            background=saving.background_save,
            timeout=self.world.timeout,
            spared=None if parent is None else parent.parent.resolve() / parent.name,
            trained_on=setup.record.trained_on_bytes if self.world.is_main else b"",
        )

    def _record_end(self, reason: Reason, step: int) -> None:
        if not self.world.is_main:
            return
        self._record(reason.state, reason.state, step, **({"reason": str(reason)} if reason else {}))
        # A preempted run is restarted automatically, so keep a STOP file that came too late for the next launch to see.
        if reason.state != "preempted":
            (self.run_dir / preflight.STOP_FILE).unlink(missing_ok=True)
        if not reason:
            logger.info("finished at step %d; the run is in %s", step, self.run_dir)
        elif any(own_manifests(self.run_dir)):
            logger.info(
                "%s by %s at step %d. The run is saved in %s, and the same command resumes it.",
                *(reason.state, reason, step, self.run_dir.absolute()),
            )
        else:
            logger.info("%s by %s before the first step. The same command begins the run again.", reason.state, reason)

    def _record(self, state: str, event: str, step: int, **details: object) -> None:
        if self.lease is not None:
            self.lease.check()
            write_status(self.run_dir, state, step=step, **details)
            log_event(self.run_dir, event, step, **details)


def fit(**settings: Any) -> Result:
    """Train or resume a run, and say how it ended. The keywords are the keys of a settings file, and `config`.

    Under torchrun, or in a process group, every rank must call it. Ctrl-C and SIGTERM save the run and return, so check
    the result's `state`. Raises `UserError` for what cannot be used, and `ArcringError` for a failure.
    """
    if isinstance(threading.current_thread(), Background):  # This call would wait for ever for the job that made it.
        raise UserError(
            "arcring.fit was called by code that a job had imported or called, such as the module of its model_class. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    stop_signal = StopSignal()
    stop_signal.started = time.monotonic()  # The time limit is this call's, however old torchrun is.
    with _stop_on_signals(stop_signal):
        # In a thread of its own, the job neither sees nor changes the caller's grad mode, autocast or denormal mode.
        job = Background(lambda: _fit(settings, stop_signal))
        while job.is_alive():
            job.join(0.1)  # Python runs signal handlers in between.
    return job.result()


def _fit(settings: dict[str, Any], stop_signal: StopSignal) -> Result:
    with _one_at_a_time, preserved_process(), _console_logging():
        try:
            return run_job(Request.from_values(settings, "fit"), stop_signal)
        except Exception as error:
            if (known := explain(error)) is None:
                raise
            # The traceback would hold the model's memory, and keep open the sockets on which other ranks wait.
            traceback.clear_frames(error.__traceback__)
            if known is error:
                raise
            raise known from error


@contextmanager
def _stop_on_signals(stop_signal: StopSignal) -> Iterator[None]:
    """Only the main thread can catch signals. A second Ctrl-C raises, and leaves the job to stop in the background."""
    first_interrupt: float | None = None

    def on_interrupt(_number: int, _frame: FrameType | None) -> None:
        nonlocal first_interrupt
        stop_signal.signalled, first_interrupt = Reason.INTERRUPT, first_interrupt or time.monotonic()
        if time.monotonic() - first_interrupt > SECONDS_BETWEEN_INTERRUPTS:
            raise KeyboardInterrupt

    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    # None stands for a handler that was installed outside Python, which could not be put back.
    catching = threading.current_thread() is threading.main_thread() and None not in handlers.values()
    try:
        if catching:
            stop_signal.catch_signals()
            signal.signal(signal.SIGINT, on_interrupt)
        yield
    except BaseException:
        stop_signal.signalled = Reason.INTERRUPT
        raise
    finally:
        for number, handler in handlers.items() if catching else ():
            signal.signal(number, handler)


@contextmanager
def _console_logging() -> Iterator[None]:
    """Print what the program prints, unless the caller has given the `arcring` logger a level or handlers."""
    package = logging.getLogger("arcring")
    handlers, level, propagate = package.handlers, package.level, package.propagate
    is_main = dist.get_rank() == 0 if dist.is_initialized() else is_main_process()
    console = configure_logging(is_main)
    if is_main:
        package.setLevel(level or logging.INFO)
    if handlers:
        package.handlers, package.propagate = handlers, propagate
    try:
        yield
    finally:
        package.handlers, package.propagate = handlers, propagate
        package.setLevel(level)
        console.close()
