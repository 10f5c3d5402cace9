"""Saving from all ranks: a short pause for a copy, then `dcp.save` on a thread with its own process group."""

import json
import shutil
import threading
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from arcring.checkpoint import folder
from arcring.checkpoint.lease import Lease
from arcring.checkpoint.writing import Publisher, SaveRequest, Snapshot, Writer
from arcring.errors import ArcringError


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
        spared: Path | None = None,
        trained_on: bytes = b"",
    ) -> None:
        self._run_dir = Path(run_dir).resolve()
        self._publisher = Publisher(self._run_dir, lease, keep_last, keep_every, spared, trained_on)
        self._background = background
        self._rank = dist.get_rank()
        self._group: Any = dist.new_group(backend="gloo", timeout=timeout)
        self._snapshot: Snapshot | None = None
        self._thread: threading.Thread | None = None
        self._failure: str | None = None

    def save(
        self,
        tensors: dict[str, Tensor],
        state: dict[str, Any],
        *,
        step: int,
        epoch: int,
        best: bool = False,
        diverged: bool = False,
    ) -> None:
        """Wait for the previous save, and copy the tensors. They and `state` may change as soon as this returns.

        A checkpoint whose weights have `diverged` displaces no sound one.
        """
        self.wait()
        with torch.no_grad():
            if self._snapshot is None or not self._snapshot.fits(tensors):
                self._snapshot = None  # Free the old copies first.
                self._snapshot = Snapshot(tensors)
            self._snapshot.take(tensors)
        content = json.dumps(state).encode() if self._rank == 0 else b""
        request = SaveRequest(folder.temporary(self._run_dir / "saving"), content, step, epoch, best, diverged)
        self._thread = threading.Thread(target=self._run, args=(request,), name="arcring-save", daemon=True)
        self._thread.start()
        if not self._background:
            self.wait()

    @property
    def failed(self) -> bool:
        """Whether a save has failed and `wait` has not yet raised. Ranks may learn it a moment apart."""
        return self._failure is not None

    def wait(self) -> None:
        """Return once the last save is published. If it failed on any rank, raise on all of them, once."""
        if self._thread:
            self._thread.join()
        failure, self._thread, self._failure = self._failure, None, None
        if failure:
            raise ArcringError(failure)

    def let_finish(self, seconds: float) -> None:
        """Wait a limited time for the current save. This is for a failing job, whose other ranks may never answer."""
        if self._thread:
            self._thread.join(seconds)

    def close(self) -> None:
        try:
            self.wait()
        finally:
            if self._group is not None and dist.is_initialized():
                dist.destroy_process_group(self._group)
            self._group = self._snapshot = None

    def _run(self, request: SaveRequest) -> None:
        try:
            name = self._broadcast(request.partial.name)
            writer = Writer(self._run_dir / name, partial(self._publisher.publish, request))
            dcp.save({}, storage_writer=writer, planner=self._snapshot, process_group=self._group)
            cause = self._broadcast(writer.failure)
        except dcp.CheckpointException as error:  # Planning failed. This is not an `Exception`.
            cause = " ".join(f"{failure!r} on rank {rank}." for rank, (failure, _) in error.failures.items())
        except Exception as error:
            cause = f"a rank died or did not answer in time ({error})."
        if cause:
            self._snapshot = None  # Its plan may be incomplete.
            if self._rank == 0:
                shutil.rmtree(request.partial, ignore_errors=True)  # The next start removes what is left.
            self._failure = (
                f"could not save step {request.step} in {self._run_dir}: {cause} "
                "Earlier checkpoints are intact, and the same command resumes from the newest."
            )

    def _broadcast(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, 0, self._group)
        return box[0]
