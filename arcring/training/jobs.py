"""The three jobs of `arcring.train`, and a training job's life from taking the run folder to its last status."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path

from arcring.checkpoint import Lease, recover
from arcring.config.request import Request
from arcring.errors import ArcringError, UserError
from arcring.runtime.program import explain
from arcring.runtime.stopping import Reason, Stopped, StopWatch
from arcring.runtime.world import World, join_world
from arcring.telemetry.console import phase
from arcring.telemetry.records import log_event, read_status, write_status
from arcring.training.dry_run import print_plan
from arcring.training.eval_only import evaluate_checkpoint
from arcring.training.loop import train
from arcring.training.run import Run
from arcring.training.setup import Setup, prepare, run_folder
from arcring.training.topology import Topology

logger = logging.getLogger(__name__)


def run_job(request: Request, watch: StopWatch) -> None:
    launch = request.fresh().launch
    if launch.checkpoint is not None and not launch.eval_only:
        raise UserError("--checkpoint goes with --eval-only. To train from its weights use --init-from.")
    if launch.eval_only and (launch.init_from is not None or launch.dry_run):
        raise UserError("--eval-only goes with neither --init-from nor --dry-run. Name the weights with --checkpoint.")
    watch.time_limit = launch.time_limit
    with ExitStack() as stack:
        with phase("join the ranks"):
            world = stack.enter_context(join_world(launch.device, launch.timeout, launch.threads))
            topology = Topology.connect(world, launch.ring_size, launch.layout)
        if launch.dry_run:
            print_plan(request, world, topology)
        elif launch.eval_only:
            evaluate_checkpoint(request, world, topology, watch)
        else:
            TrainingJob(run_folder(launch), world, topology, watch).run(request)


class TrainingJob:
    def __init__(self, run_dir: Path, world: World, topology: Topology, watch: StopWatch) -> None:
        self.run_dir, self.world, self.topology, self.watch = run_dir, world, topology, watch
        self.lease = Lease(run_dir) if world.is_main else None

    def run(self, request: Request) -> None:
        if not self.world.on_main(self._take_folder):
            logger.info("stopped while waiting for the lock on %s", self.run_dir)
            return
        self.watch.stop_file = self.run_dir / "STOP" if self.world.is_main else None
        try:
            self._run_locked(request)
        finally:
            if self.lease is not None:
                self.lease.release()

    def _take_folder(self) -> bool:
        assert self.lease is not None
        return self.lease.acquire(lambda: bool(self.watch.reason()))

    def _run_locked(self, request: Request) -> None:
        with phase("find a checkpoint"):
            path, step = self.world.on_main(self._newest_checkpoint)
        try:
            with phase("load the data"):
                setup = self.world.on_all_unless_stopped(lambda: prepare(request, path), self.watch)
            if self.world.on_main(lambda: self._has_finished(setup)):
                return
            self.world.stop_if_asked(self.watch)
        except Stopped as stop:
            self._end_early(stop.reason, step)
            return
        run = Run(setup, self.run_dir, self.world, self.topology, self.watch, self.lease)
        try:
            self._record("running", "resume" if path else "start", step, world_size=self.world.size)
            reason = train(run)
        except Exception as error:
            with suppress(ArcringError):  # The disk may be full, or the folder another job's by now.
                self._record("failed", "failed", run.position.step, error=str(explain(error) or repr(error)))
            raise
        finally:
            run.reporter.close()
        if reason:
            self._end_early(reason, run.position.step)
        else:
            self._record("finished", "finished", run.position.step)
            logger.info("finished at step %d; the run is in %s", run.position.step, self.run_dir)

    def _newest_checkpoint(self) -> tuple[Path | None, int]:
        checkpoint = recover(self.run_dir)
        return (checkpoint.path, checkpoint.step) if checkpoint else (None, 0)

    def _has_finished(self, setup: Setup) -> bool:
        step, status = setup.position.step, read_status(self.run_dir) or {}
        if step < setup.total_steps or (status.get("state"), status.get("step")) != ("finished", step):
            return False
        logger.info(
            "the run in %s has finished, at step %d. Raise --steps or --epochs to extend it, "
            "score it again with --eval-only, or give another --out-dir to begin anew.",
            *(self.run_dir, step),
        )
        return True

    def _end_early(self, reason: Reason, step: int) -> None:
        self._record(reason.state, reason.state, step, reason=str(reason))
        if reason is Reason.STOP_FILE and self.watch.stop_file is not None:
            self.watch.stop_file.unlink(missing_ok=True)
        logger.info("%s by %s at step %d; the same command resumes", reason.state, reason, step)

    def _record(self, state: str, event: str, step: int, **details: object) -> None:
        if self.lease is not None:
            self.lease.check()
            write_status(self.run_dir, state, step=step, **details)
            log_event(self.run_dir, event, step, **details)
