"""Saving from all ranks: a short pause for a copy, and the rest on a thread with its own process group."""

import json
import logging
import shutil
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arcring.checkpoint import folder
from arcring.checkpoint.lease import Lease
from arcring.checkpoint.manifest import write_file
from arcring.checkpoint.publishing import Publisher, SaveRequest, Written
from arcring.checkpoint.staging import Snapshot
from arcring.errors import ArcringError

log = logging.getLogger(__name__)


class Saver:
    """Every rank builds one and calls it at the same points. Only rank 0 has a lease."""

    def __init__(
        self,
        run_dir: Path | str,
        lease: Lease | None,
        *,
        keep_last: int,
        keep_every: int | None,
        background: bool,
        timeout: timedelta,
    ) -> None:
        self._run_dir = Path(run_dir).resolve()
        self._publisher = Publisher(self._run_dir, lease, keep_last, keep_every)
        self._background = background
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._group: Any = dist.new_group(backend="gloo", timeout=timeout)
        self._snapshot: Snapshot | None = None
        self._thread: threading.Thread | None = None
        self._failure: str | None = None

    def save(
        self, tensors: dict[str, Tensor], state: dict[str, Any], *, step: int, epoch: int, best: bool = False
    ) -> None:
        """Wait for the save before and copy the tensors. They and `state` may change as soon as this returns."""
        self.wait()
        with torch.no_grad():
            if self._snapshot is None or not self._snapshot.fits(tensors):
                self._snapshot = None  # Free the old buffer first.
                self._snapshot = Snapshot(tensors, self._rank)
            self._snapshot.take(tensors)
        content = json.dumps(state).encode() if self._rank == 0 else b""
        request = SaveRequest(folder.temporary(self._run_dir / "saving"), content, step, epoch, best)
        self._thread = threading.Thread(
            target=self._run, args=(self._snapshot, request), name="arcring-save", daemon=True
        )
        self._thread.start()
        if not self._background:
            self.wait()

    @property
    def failed(self) -> bool:
        """Has a save failed that `wait` has yet to report? Ranks may learn it a moment apart."""
        return self._failure is not None

    def wait(self) -> None:
        """Return once the last save is published. If it failed on any rank, raise on all of them, once."""
        if self._thread:
            self._thread.join()
        failure, self._thread, self._failure = self._failure, None, None
        if failure:
            raise ArcringError(failure)

    def let_finish(self, seconds: float) -> None:
        """For a job that is failing, and whose other ranks may never answer: give the save under way some time."""
        if self._thread:
            self._thread.join(seconds)

    def close(self) -> None:
        try:
            self.wait()
        finally:
            if self._group is not None and dist.is_initialized():
                dist.destroy_process_group(self._group)
            self._group = self._snapshot = None

    def _run(self, snapshot: Snapshot, request: SaveRequest) -> None:
        try:
            cause = self._save_together(snapshot, request)
        except Exception as error:  # A collective failed, so there is no one left to agree with.
            self._discard(request)
            cause = f"a rank died or did not answer in time ({error})."
        if cause:
            self._failure = (
                f"could not save step {request.step} in {self._run_dir}: {cause} "
                "Earlier checkpoints are intact, and the same command resumes from the newest."
            )

    def _save_together(self, snapshot: Snapshot, request: SaveRequest) -> str | None:
        """Return the cause of a failure. A rank that fails still joins every collective, so none is left waiting."""
        partial = self._run_dir / self._broadcast(request.partial.name)
        reports: list[Any] = [None] * self._world_size
        dist.gather_object(self._write(snapshot, partial), reports if self._rank == 0 else None, 0, self._group)
        return self._broadcast(self._publish(request, reports) if self._rank == 0 else None)

    def _write(self, snapshot: Snapshot, partial: Path) -> Written | str:
        try:
            partial.mkdir(parents=True, exist_ok=True)
            files = {snapshot.file: write_file(partial / snapshot.file, snapshot.content)} if snapshot.content else {}
            return Written(files, snapshot.pickled_index)
        except Exception as error:
            return self._explain(error)

    def _publish(self, request: SaveRequest, reports: list[Any]) -> str | None:
        cause = next((report for report in reports if isinstance(report, str)), None)
        if cause is None:
            try:
                self._publisher.publish(request, reports)
            except Exception as error:
                cause = self._explain(error)
        if cause:
            self._discard(request)
        return cause

    def _discard(self, request: SaveRequest) -> None:
        if self._rank == 0:
            shutil.rmtree(request.partial, ignore_errors=True)  # The next start clears what stays.

    def _broadcast(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def _explain(self, error: Exception) -> str:
        if isinstance(error, ArcringError):
            return str(error)
        if isinstance(error, OSError):
            return f"{error.strerror or error} on rank {self._rank}. Free some space, or check the disk."
        log.exception("Saving failed unexpectedly.")
        return f"{error!r} on rank {self._rank}."
