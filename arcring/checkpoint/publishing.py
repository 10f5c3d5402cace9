"""Rank 0's part of a save: the manifest, the rename, the links, and then pruning."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from arcring.checkpoint import folder
from arcring.checkpoint.folder import BEST, CYCLING_LINK, FORCE, LATEST
from arcring.checkpoint.lease import Lease
from arcring.checkpoint.manifest import (
    MANIFEST,
    METADATA,
    STATE,
    Files,
    flush_file,
    read_manifest,
    write_file,
    write_manifest,
)
from arcring.errors import ArcringError
from arcring.files import sync_path

LAG_SECONDS = 30.0  # How long a shared file system may take to show another node's file.

log = logging.getLogger(__name__)


class SaveRequest(NamedTuple):
    """One save: the temporary folder that the ranks write to, and what goes with the tensors."""

    partial: Path
    state: bytes
    step: int
    epoch: int
    best: bool


@dataclass(frozen=True)
class Publisher:
    run_dir: Path
    lease: Lease | None
    keep_last: int
    keep_every: int | None

    def publish(self, request: SaveRequest, files: Files) -> None:
        partial = request.partial
        _await_files(partial, files)
        files = files | {METADATA: flush_file(partial / METADATA), STATE: write_file(partial / STATE, request.state)}
        number = folder.next_number(self.run_dir)
        periodic = bool(self.keep_every and (number + 1) % self.keep_every == 0)
        labels = {"number": number, "periodic": periodic, "best": request.best}
        write_manifest(partial / MANIFEST, step=request.step, epoch=request.epoch, **labels, files=files)
        sync_path(partial)
        self._check_lease()
        final = partial.rename(self.run_dir / folder.checkpoint_name(number, periodic or request.best))
        sync_path(self.run_dir)
        for link in (CYCLING_LINK, LATEST, BEST) if request.best else (CYCLING_LINK, LATEST):
            folder.point(link, final)
        sync_path(self.run_dir)
        self._prune()

    def _check_lease(self) -> None:
        if self.lease:
            self.lease.check()

    def _prune(self) -> None:
        if self.keep_last < 0:
            return
        best = folder.link_target(self.run_dir, BEST)
        for path in folder.saved(self.run_dir)[max(self.keep_last, 1) :]:
            if path != best and _may_prune(path):
                self._check_lease()
                try:
                    folder.remove(path)
                except FileNotFoundError:
                    pass  # Some clusters prune too.
                except OSError as error:
                    log.warning("Could not prune %s: %s.", path, error)


def _may_prune(path: Path) -> bool:
    """A `_force` folder is pruned only if it was kept just for being the best. Users add the suffix to keep one."""
    try:
        manifest = read_manifest(path)
    except ArcringError:
        return False  # The next start reports it and sets it aside.
    return not path.name.endswith(FORCE) or bool(manifest.get("best") and not manifest.get("periodic"))


def _await_files(partial: Path, files: Files) -> None:
    deadline = time.monotonic() + LAG_SECONDS
    for name, entry in files.items():
        while _size(partial / name) != entry["size"]:
            if time.monotonic() > deadline:
                raise ArcringError(
                    f"rank 0 cannot see all of {name}, which another rank wrote. "
                    "The run folder must be on a file system that all nodes share."
                )
            time.sleep(0.1)


def _size(path: Path) -> int | None:
    try:
        with path.open("rb") as file:  # Opening makes NFS ask the server, where `stat` may answer from a cache.
            return file.seek(0, 2)
    except FileNotFoundError:
        return None
