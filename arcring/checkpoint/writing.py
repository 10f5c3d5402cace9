"""Writing a checkpoint: each rank's copy and file, then rank 0's manifest, rename, links and pruning."""

import functools
import hashlib
import io
import itertools
import json
import logging
import os
import pickle
import struct
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.filesystem import _StorageInfo

from arcring.checkpoint import folder
from arcring.checkpoint.folder import BEST, CYCLING_LINK, FORCE, LATEST, run_id_in, run_id_of
from arcring.checkpoint.lease import Lease
from arcring.checkpoint.reading import (
    FORMAT,
    MANIFEST,
    METADATA,
    STATE,
    TRAINED_ON,
    Files,
    Manifest,
    bytes_of,
    checksum_label,
    find_values,
    manifest_checksum,
    read_manifest,
)
from arcring.errors import ArcringError
from arcring.files import sync_path
from arcring.runtime.world import local

LAG_SECONDS = 30.0  # How long a shared file system may take to show another node's file.

log = logging.getLogger(__name__)


class Snapshot(dcp.DefaultSavePlanner):
    """CPU copies of this rank's shards, and the plan for writing them. Both are reused while the tensors fit.

    `dcp.async_save` makes its copies tensor by tensor, and pauses training many times as long. torch's own plan cache
    is shared by all savers of a process.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__(dedup_save_to_lowest_rank=True)
        self._signature = _signature(tensors)
        self._unplanned = dict(tensors)  # Only their shapes and placements are read.
        self._devices = {shard.device for shard in map(local, tensors.values()) if shard.is_cuda}
        self._copies = {
            name: torch.empty(shard.shape, dtype=shard.dtype, device="cpu", pin_memory=shard.is_cuda)
            for name, shard in zip(tensors, map(local, tensors.values()), strict=True)
        }
        self.archives: list[_Archive] = []  # What this rank writes, in the order of its plan.
        self._global_plan: tuple[list[dcp.SavePlan], dcp.Metadata] | None = None
        self._index = b""

    def fits(self, tensors: dict[str, Tensor]) -> bool:
        return _signature(tensors) == self._signature

    def take(self, tensors: dict[str, Tensor]) -> None:
        if tensors:
            torch._foreach_copy_(list(self._copies.values()), list(map(local, tensors.values())), non_blocking=True)
        for device in self._devices:
            torch.cuda.current_stream(device).synchronize()

    @torch.no_grad()
    def create_local_plan(self) -> dcp.SavePlan:
        """Empty after the first save."""
        tensors, self._unplanned = self._unplanned, {}
        plan = create_default_local_save_plan(tensors, self.is_coordinator)
        return replace(plan, planner_data={name: (name,) for name in tensors})

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        if any(plan.planner_data != all_plans[0].planner_data for plan in all_plans):
            raise ValueError("the ranks are saving different tensors")
        self._global_plan = self._global_plan or super().create_global_plan(all_plans)
        # `dcp.save` broadcasts the metadata that is returned here, and no rank needs it.
        return self._global_plan[0] if all_plans[0].planner_data else all_plans, dcp.Metadata({})

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        self.archives = self.archives or [_Archive(self._copies[item.index.fqn]) for item in new_plan.items]
        return new_plan

    def index(self, lengths: list[list[int]]) -> bytes:
        """The content of `.metadata`, given the lengths of each rank's archives. Only rank 0 has it."""
        if not self._index and self._global_plan:
            plans, metadata = self._global_plan
            places = {
                item.index: _StorageInfo(_data_file(rank), end - length, length)
                for rank, (plan, sizes) in enumerate(zip(plans, lengths, strict=True))
                for item, length, end in zip(plan.items, sizes, itertools.accumulate(sizes), strict=True)
            }
            self._index = pickle.dumps(replace(metadata, storage_data=places, version="1.0.0"))
        return self._index


def _signature(tensors: dict[str, Tensor]) -> list[tuple]:
    return [(name, type(tensor), tensor.shape, tensor.dtype, tensor.is_cuda) for name, tensor in tensors.items()]


class Writer(dcp.FileSystemWriter):
    """Each rank writes, flushes and checksums its file. Then rank 0 calls `publish`, or sets `failure`.

    Errors travel as text. torch drops their cause on the way, and torch 2.11 cannot send them on Python 3.13.
    """

    def __init__(self, partial: Path, publish: Callable[[Files], None]) -> None:
        super().__init__(partial)
        self._partial, self._publish = partial, publish
        self.failure: str | None = None

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan  # `_write` makes the folder, where an error is caught.

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> torch.futures.Future:
        self._snapshot: Snapshot = planner
        report: torch.futures.Future = torch.futures.Future()
        try:
            report.set_result(self._write())
        except Exception as error:
            report.set_result(_explain(error))
        return report

    def _write(self) -> tuple[list[int], Files]:
        self._partial.mkdir(parents=True, exist_ok=True)
        if not self._snapshot.archives:
            return [], {}
        path = self._partial / _data_file(dist.get_rank())
        with path.open("wb", buffering=1 << 20) as file:
            lengths = [archive.write(file) for archive in self._snapshot.archives]
        return lengths, {path.name: flush_file(path)}

    def finish(self, metadata: dcp.Metadata, results: list[Any]) -> None:
        self.failure = next((report for report in results if isinstance(report, str)), None)
        if self.failure is None:
            try:
                index = self._snapshot.index([lengths for lengths, _ in results])
                files = {name: entry for _, written in results for name, entry in written.items()}
                self._publish(files | {METADATA: write_file(self._partial / METADATA, index)})
            except Exception as error:
                self.failure = _explain(error)


def _data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


class _Archive:
    """Writes what `torch.save` would for a contiguous CPU tensor. A call of that for each takes most of a save."""

    def __init__(self, tensor: Tensor) -> None:
        self._values = bytes_of(tensor)
        self._head, tail, self._crc_places = _frame(tensor.dtype, tensor.shape)
        self._tail = bytearray(tail)

    def write(self, file: BinaryIO) -> int:
        crc = zlib.crc32(self._values)
        for place in self._crc_places:
            struct.pack_into("<I", self._tail, place, crc)
        return file.write(self._head) + file.write(self._values) + file.write(self._tail)


@functools.cache
def _frame(dtype: torch.dtype, shape: torch.Size) -> tuple[bytes, bytes, tuple[int, ...]]:
    """The bytes of an archive before and after its values, and where the latter hold the values' CRC."""
    torch.save(torch.zeros(shape, dtype=dtype, device="cpu"), stream := io.BytesIO())
    archive = stream.getvalue()
    values = find_values(archive)
    head, tail = archive[: values.start], archive[values.stop :]
    # A zip has the CRC 4 bytes after the values, and again in its directory, 30 bytes before the entry's name.
    return head, tail, (4, tail.rindex(b"archive/data/0") - 30) if values else ()


def _explain(error: BaseException) -> str:
    if isinstance(error, ArcringError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.strerror or error} on rank {dist.get_rank()}. Free some space, or check the disk."
    return f"{error!r} on rank {dist.get_rank()}."


class SaveRequest(NamedTuple):
    """One save: the temporary folder that the ranks write to, and what goes with the tensors."""

    partial: Path
    state: bytes
    step: int
    epoch: int
    best: bool
    diverged: bool


@dataclass(frozen=True)
class Publisher:
    run_dir: Path
    lease: Lease | None
    keep_last: int
    keep_every: int | None
    spared: Path | None = None
    """A checkpoint that is never pruned."""
    trained_on: bytes = b""
    _manifests: dict[str, Manifest | None] = field(default_factory=dict)
    """By name, so that a save reads no kept checkpoint again. None for a folder that is not ours to prune."""

    def publish(self, request: SaveRequest, files: Files) -> None:
        partial = request.partial
        _await_files(partial, files)
        files = files | {STATE: write_file(partial / STATE, request.state)}
        if self.trained_on:
            files[TRAINED_ON] = write_file(partial / TRAINED_ON, self.trained_on)
        number = folder.next_number(self.run_dir)
        periodic = bool(self.keep_every and (number + 1) % self.keep_every == 0)
        labels = {"number": number, "periodic": periodic, "best": request.best}
        if request.diverged:
            labels["diverged"] = True
        write_manifest(partial / MANIFEST, step=request.step, epoch=request.epoch, **labels, files=files)
        sync_path(partial)
        self._check_lease()
        final = partial.rename(self.run_dir / folder.checkpoint_name(number, periodic or request.best))
        sync_path(self.run_dir)
        for link in (CYCLING_LINK, LATEST, BEST) if request.best else (CYCLING_LINK, LATEST):
            folder.point(link, final)
        sync_path(self.run_dir)
        self._prune(run_id_in(request.state), request.diverged)

    def _check_lease(self) -> None:
        if self.lease:
            self.lease.check()

    def _prune(self, run_id: str | None, diverged: bool) -> None:
        names = folder.numbered_names(self.run_dir)
        for name in set(names) - self._manifests.keys():
            self._manifests[name] = self._own_manifest(name, run_id)
        for name in self._manifests.keys() - set(names):
            del self._manifests[name]
        ours = [(name, manifest) for name in names if (manifest := self._manifests[name])]
        linked = [folder.link_target(self.run_dir, name) for name in (BEST, *folder.earlier_best_links(self.run_dir))]
        # A step is saved before it is measured, and again if it proves the best. The second save replaces the first.
        replaced = [old for (_, new), old in pairwise(ours) if new.get("best") and new["step"] == old[1]["step"]]
        ours = [each for each in ours if each not in replaced]
        for name, manifest in replaced + (ours[max(self.keep_last, 1) :] if self.keep_last >= 0 else []):
            if not _may_prune(name, manifest, diverged) or (path := self.run_dir / name) in (*linked, self.spared):
                continue
            if self._own_manifest(name, run_id):  # A user may have put another in its place meanwhile.
                self._remove(path, manifest)

    def _own_manifest(self, name: str, run_id: str | None) -> Manifest | None:
        try:
            return read_manifest(self.run_dir / name) if run_id_of(self.run_dir / name) == run_id else None
        except ArcringError:
            return None  # Another program's, or damaged. The next start reports it.

    def _remove(self, path: Path, manifest: Manifest) -> None:
        self._check_lease()
        try:
            _rescue_additions(path, manifest)
            folder.remove(path)
        except FileNotFoundError:
            pass  # Some clusters prune too.
        except OSError as error:
            log.warning("Could not prune %s: %s.", path, error)


def _rescue_additions(checkpoint: Path, manifest: Manifest) -> None:
    """Move out what a user has put in a checkpoint, as by `--submission RUN/latest/answers.json`.

    Hidden files alone do not count, since file systems and file managers leave those.
    """
    added = [path for path in checkpoint.iterdir() if path.name not in (MANIFEST, *manifest["files"])]
    if names := sorted(path.name for path in added if not path.name.startswith(".")):
        destination = folder.next_earlier_folder(checkpoint.parent)
        destination.mkdir()
        for path in added:
            path.rename(destination / path.name)
        log.warning("%s is pruned. What was added to it is kept in %s: %s.", checkpoint, destination, ", ".join(names))


def _may_prune(name: str, manifest: Manifest, diverged: bool) -> bool:
    """A `_force` folder is pruned only if it was kept just for being the best. Users add the suffix to keep one."""
    if diverged and not manifest.get("diverged"):
        return False  # The run may have to go back to it.
    return not name.endswith(FORCE) or bool(manifest.get("best") and not manifest.get("periodic"))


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


def flush_file(path: Path) -> dict[str, Any]:
    """Flush a file to the disk, and return its entry for a manifest."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
        return {"checksum": checksum_label(hashlib.file_digest(file, "sha256")), "size": file.tell()}


def write_file(path: Path, content: bytes) -> dict[str, Any]:
    path.write_bytes(content)
    return flush_file(path)


def write_manifest(path: Path, **fields: Any) -> None:
    # The checksum must be of what a reader will parse: JSON turns tuples into lists and keys into strings.
    manifest = json.loads(json.dumps({"format": FORMAT, **fields}))
    write_file(path, (json.dumps({**manifest, "checksum": manifest_checksum(manifest)}, indent=2) + "\n").encode())
