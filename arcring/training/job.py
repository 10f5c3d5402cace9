"""The three jobs of `arcring.train`, and a training job's life from taking the run folder to its last status."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from arcring.checkpoint import Lease, Saver, folder
from arcring.checkpoint.recovery import own_manifests
from arcring.config.request import Request
from arcring.errors import ArcringError, UserError
from arcring.files import require_writable, user_path
from arcring.runtime.failures import explain
from arcring.runtime.stopping import SECONDS_TO_EXIT, Reason, Stopped, StopSignal, Watcher
from arcring.runtime.world import Topology, World, abort_groups, join_world
from arcring.telemetry.console import phase
from arcring.telemetry.records import log_event, write_status
from arcring.training import preflight
from arcring.training.dry_run import print_plan
from arcring.training.evaluation import evaluate_checkpoint, own_scores
from arcring.training.occupants import STOP_FILE, require_vacant, require_vacant_for
from arcring.training.run import Run, train
from arcring.training.setup import (
    Setup,
    Start,
    find_parent,
    find_start,
    keep_aside,
    prepare,
    results_folder,
    run_folder,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")

SECONDS_FOR_LAST_SAVE = 20.0
SECONDS_TO_UNWIND = 2.0


@dataclass(frozen=True)
class Result:
    """How a job ended."""

    state: str
    """As in status.json: "finished", "preempted" or "stopped". A dry run is "planned"."""
    step: int
    run_dir: Path
    scores: dict[str, dict[str, Any]]
    """The job's own latest scores.json of each of its evaluation sets, by the set's name."""


@dataclass(frozen=True)
class Ranks:
    """A job's work runs in a thread, while the calling thread watches it. Each has process groups of its own."""

    work: World
    topology: Topology
    job: World
    """For the calling thread. It stays usable when the work is abandoned."""
    stop_signal: StopSignal

    @contextmanager
    def watching(self) -> Iterator[Watcher]:
        watcher = Watcher(self.job, self.stop_signal)
        try:
            yield watcher
        finally:
            if watcher.abandoned and watcher.thread is not None:  # It may be waiting for a rank that has left.
                abort_groups([self.work.control, self.work.group, self.topology.group])
                watcher.thread.join(SECONDS_TO_UNWIND)


def run_job(request: Request, stop_signal: StopSignal) -> Result:
    launch = request.launch
    if launch.checkpoint is not None and not launch.eval_only:
        raise UserError("--checkpoint goes with --eval-only. To train from its weights use --init-from.")
    if launch.eval_only and (launch.init_from is not None or launch.dry_run):
        raise UserError("--eval-only goes with neither --init-from nor --dry-run. Name the weights with --checkpoint.")
    preflight.refuse_urls(request)
    run_dir = run_folder(launch)
    stop_signal.time_limit, stop_signal.reserve = launch.time_limit, SECONDS_TO_EXIT
    with ExitStack() as stack:
        with phase("join the ranks"):
            world = stack.enter_context(join_world(launch.device, launch.timeout, launch.threads, stop_signal))
            topology = Topology.connect(world, launch.ring_size, launch.layout)
            ranks = Ranks(world, topology, world.with_own_control(), stop_signal)
        stack.enter_context(torch.random.fork_rng([world.device] if world.device.type == "cuda" else []))
        preflight.warn_of_gpu_preset(launch, world.device)
        if launch.dry_run and (request.config_values | request.flags).get("compile"):
            world.on_all(lambda: preflight.require_compiler(world.device))
        try:
            if launch.dry_run:
                with ranks.watching() as watcher:
                    watcher.run_in_thread(lambda: print_plan(request, world, topology, stop_signal))
                return Result("planned", 0, run_dir, {})
            if launch.eval_only:
                with ranks.watching() as watcher:
                    reason, step, scores = watcher.run_in_thread(
                        lambda: evaluate_checkpoint(request, world, topology, stop_signal)
                    )
            else:
                job = TrainingJob(run_dir, ranks)
                reason, step = job.run(request)
                scores = ranks.job.on_main(lambda: {} if job.setup is None else own_scores(job.setup))
        except Stopped as stop:
            if launch.dry_run:
                logger.warning("the dry run was %s by %s", stop.reason.state, stop.reason)
            else:
                logger.info("%s by %s before the evaluation was complete", stop.reason.state, stop.reason)
            return Result(stop.reason.state, 0, run_dir, {})
        return Result(reason.state, step, run_dir, scores)


class TrainingJob:
    def __init__(self, run_dir: Path, ranks: Ranks) -> None:
        self.run_dir, self.ranks, self.world, self.stop_signal = run_dir, ranks, ranks.job, ranks.stop_signal
        self.lease = Lease(run_dir) if self.world.is_main else None
        self._run: Run | None = None
        self.setup: Setup | None = None

    def run(self, request: Request) -> tuple[Reason, int]:
        """Returns what stopped the run, or `Reason.NONE`, and its step."""
        self.world.on_main(lambda: require_vacant(self.run_dir, request.launch))
        absent = [path for path in (self.run_dir, *self.run_dir.parents) if not os.path.lexists(path)]
        try:
            self._lock()
            self.stop_signal.stop_file = self.run_dir / STOP_FILE if self.world.is_main else None
            return self._run_locked(request)
        except Stopped as stop:
            logger.info("%s by %s while waiting for the lock on %s", stop.reason.state, stop.reason, self.run_dir)
            return stop.reason, 0
        finally:
            if self.lease is not None:
                self.lease.release()
                with suppress(OSError):  # A launch that was refused leaves no new, empty folder.
                    for path in absent:
                        path.rmdir()

    def _lock(self) -> None:
        """The ranks stay in touch meanwhile, since a dead job's lock may outlast --timeout."""
        watcher = Watcher(self.world, self.stop_signal)

        def acquire() -> None:
            if self.lease is not None and not self.lease.acquire(lambda: bool(watcher.reason)):
                raise Stopped(watcher.reason)

        watcher.run(acquire)

    def _run_locked(self, request: Request) -> tuple[Reason, int]:
        self.world.on_main(lambda: preflight.require_symlinks(self.run_dir))
        preflight.require_shared(self.run_dir, self.world)
        try:
            with phase("find a checkpoint"):
                start = self._on_main_unless_stopped(
                    lambda: find_start(self.run_dir, self.lease, request.launch.rewind)
                )
                parent = self._on_main_unless_stopped(lambda: find_parent(request, resuming=not start.is_anew))
            with phase("load the data"):
                self.setup = setup = self.world.on_all_unless_stopped(
                    lambda: prepare(request, start.checkpoint, parent, start.is_anew), self.stop_signal
                )
            if self.world.on_main(lambda: self._has_finished(setup)):
                return Reason.NONE, setup.position.step
            self.world.on_main(lambda: require_vacant_for(setup, self.run_dir, self.world.size))
            if (launch := setup.record.settings.launch).results_dir:
                self.world.on_main(lambda: require_writable(results_folder(launch), "--results-dir"))
            if setup.record.settings.speed.compile:
                self.world.on_all_unless_stopped(
                    lambda: preflight.require_compiler(self.world.device), self.stop_signal
                )
            self.world.stop_if_asked(self.stop_signal)
        except Stopped as stop:
            reason, step = stop.reason, self.world.on_main(self._saved_step)
            self._record_end(reason, step)
        else:
            self._move_to(start, setup)
            reason, step = self._train(setup), setup.position.step
        self._announce_end(reason, step)
        return reason, step

    def _on_main_unless_stopped(self, action: Callable[[], T]) -> T:
        results = self.world.on_all_unless_stopped(lambda: [action()] if self.world.is_main else [], self.stop_signal)
        return self.world.on_main(results.pop)

    def _saved_step(self) -> int:
        return next((manifest["step"] for _, manifest in own_manifests(self.run_dir)), 0)

    def _move_to(self, start: Start, setup: Setup) -> None:
        self.world.on_main(lambda: keep_aside(self.run_dir, start))
        if start.rewinds is not None:
            setup.position.rewinds = start.rewinds
            if not self.world.on_main((self.run_dir / folder.BEST).is_symlink):  # The best of that time was pruned.
                setup.position.best = {}

    def _train(self, setup: Setup) -> Reason:
        position, event = setup.position, "resume" if setup.resumed else "start"
        saver, reason = self._saver(setup), Reason.NONE
        with ExitStack() as stack:
            stack.callback(lambda: self._run.reporter.close() if self._run else None)
            watcher = stack.enter_context(self.ranks.watching())
            try:
                self.world.on_main(lambda: self._record("running", event, position.step, world_size=self.world.size))
                try:
                    watcher.run_in_thread(lambda: self._work(setup, watcher, saver), rescue=self._save_finished_step)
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
        """It makes a process group, which abandoned work might have done on only some ranks."""
        saving, launch = setup.record.settings.saving, setup.record.settings.launch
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

    def _work(self, setup: Setup, watcher: Watcher, saver: Saver) -> None:
        self._run = Run(setup, self.run_dir, self.ranks.work, self.ranks.topology, watcher, saver, self.lease)
        train(self._run)

    def _save_finished_step(self) -> None:
        if self._run is not None:
            self._run.save_finished_step()

    def _has_finished(self, setup: Setup) -> bool:
        step = setup.position.step
        if not setup.has_finished:
            return False
        logger.info(
            "the run in %s has finished, at step %d. Raise --steps, --epochs or --train-minutes to extend it, "
            "score it again with --eval-only%s, or give another --out-dir to begin anew.",
            *(self.run_dir, step, " in place of --init-from" if setup.record.settings.launch.init_from else ""),
        )
        return True

    def _record_end(self, reason: Reason, step: int) -> None:
        self._record(reason.state, reason.state, step, **({"reason": str(reason)} if reason else {}))
        # A preempted run starts again by itself, so a STOP that came too late for this launch must stay for that one.
        if reason.state != "preempted" and self.stop_signal.stop_file is not None:
            self.stop_signal.stop_file.unlink(missing_ok=True)

    def _announce_end(self, reason: Reason, step: int) -> None:
        if not self.world.is_main:
            return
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
