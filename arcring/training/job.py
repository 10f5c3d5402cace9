"""The three jobs of `arcring.train`, and a training job's life from taking the run folder to its last status."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from arcring.checkpoint import Lease, folder
from arcring.checkpoint.recovery import own_manifests
from arcring.config.request import Request
from arcring.errors import ArcringError, UserError
from arcring.files import require_writable
from arcring.runtime.failures import explain
from arcring.runtime.stopping import SECONDS_TO_EXIT, Reason, Stopped, StopSignal
from arcring.runtime.world import Topology, World, join_world
from arcring.telemetry.console import phase
from arcring.telemetry.records import log_event, write_status
from arcring.training import preflight
from arcring.training.dry_run import print_plan
from arcring.training.evaluation import evaluate_checkpoint, own_scores
from arcring.training.loop import train
from arcring.training.occupants import STOP_FILE, require_vacant, require_vacant_for
from arcring.training.run import Run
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
    preflight.refuse_urls(request)
    run_dir = run_folder(launch)
    stop_signal.time_limit, stop_signal.reserve = launch.time_limit, SECONDS_TO_EXIT
    with ExitStack() as stack:
        with phase("join the ranks"):
            world = stack.enter_context(join_world(launch.device, launch.timeout, launch.threads, stop_signal))
            topology = Topology.connect(world, launch.ring_size, launch.layout)
        stack.enter_context(torch.random.fork_rng([world.device] if world.device.type == "cuda" else []))
        preflight.warn_of_gpu_preset(launch, world.device)
        if launch.dry_run:
            if (request.config_values | request.flags).get("compile"):
                world.on_all(lambda: preflight.require_compiler(world.device))
            try:
                print_plan(request, world, topology, stop_signal)
            except Stopped as stop:
                logger.warning("the dry run was %s by %s", stop.reason.state, stop.reason)
                return Result(stop.reason.state, 0, run_dir, {})
            return Result("planned", 0, run_dir, {})
        if launch.eval_only:
            reason, step, scores = evaluate_checkpoint(request, world, topology, stop_signal)
        else:
            job = TrainingJob(run_dir, world, topology, stop_signal)
            reason, step = job.run(request)
            scores = world.on_main(lambda: {} if job.setup is None else own_scores(job.setup))
        return Result(reason.state, step, run_dir, scores)


class TrainingJob:
    def __init__(self, run_dir: Path, world: World, topology: Topology, stop_signal: StopSignal) -> None:
        self.run_dir, self.world, self.topology, self.stop_signal = run_dir, world, topology, stop_signal
        self.lease = Lease(run_dir) if world.is_main else None
        self.setup: Setup | None = None

    def run(self, request: Request) -> tuple[Reason, int]:
        """Returns what stopped the run, or `Reason.NONE`, and its step."""
        leaving, acquiring = threading.Event(), threading.Lock()

        def acquire() -> None:
            with acquiring:
                if self.lease is not None and not leaving.is_set():
                    self.lease.acquire(leaving.is_set)

        self.world.on_main(lambda: require_vacant(self.run_dir, request.launch))
        absent = [path for path in (self.run_dir, *self.run_dir.parents) if not os.path.lexists(path)]
        try:
            # The ranks stay in touch meanwhile, since a dead job's lock may outlast --timeout.
            self.world.on_all_unless_stopped(acquire, self.stop_signal)
            self.stop_signal.stop_file = self.run_dir / STOP_FILE if self.world.is_main else None
            return self._run_locked(request)
        except Stopped as stop:
            logger.info("%s by %s while waiting for the lock on %s", stop.reason.state, stop.reason, self.run_dir)
            return stop.reason, 0
        finally:
            leaving.set()
            with acquiring:  # An abandoned attempt must not take the lock after this.
                if self.lease is not None:
                    self.lease.release()
                    with suppress(OSError):  # A launch that was refused leaves no new, empty folder.
                        for path in absent:
                            path.rmdir()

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
                self.world.on_all(lambda: preflight.require_compiler(self.world.device))
            self.world.stop_if_asked(self.stop_signal)
        except Stopped as stop:
            return self._end(stop.reason, self.world.on_main(self._saved_step))
        self._move_to(start, setup)
        return self._end(self._train(setup), setup.position.step)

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
        try:
            self.world.on_main(lambda: self._record("running", event, position.step, world_size=self.world.size))
            run = Run(setup, self.run_dir, self.world, self.topology, self.stop_signal, self.lease)
            with closing(run.reporter):
                return train(run)
        except Stopped as stop:  # While the model was being built or loaded.
            return stop.reason
        except Exception as error:
            with suppress(ArcringError):  # The disk may be full, or the folder another job's by now.
                self._record("failed", "failed", position.step, error=str(explain(error) or repr(error)))
            raise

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

    def _end(self, reason: Reason, step: int) -> tuple[Reason, int]:
        self._record(reason.state, reason.state, step, **({"reason": str(reason)} if reason else {}))
        # A preempted run starts again by itself, so a STOP that came too late for this launch must stay for that one.
        if reason.state != "preempted" and self.stop_signal.stop_file is not None:
            self.stop_signal.stop_file.unlink(missing_ok=True)
        if reason:
            logger.info("%s by %s at step %d; the same command resumes", reason.state, reason, step)
        else:
            logger.info("finished at step %d; the run is in %s", step, self.run_dir)
        return reason, step

    def _record(self, state: str, event: str, step: int, **details: object) -> None:
        if self.lease is not None:
            self.lease.check()
            write_status(self.run_dir, state, step=step, **details)
            log_event(self.run_dir, event, step, **details)
