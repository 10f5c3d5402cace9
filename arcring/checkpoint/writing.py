"""Saving a checkpoint in the format of `torch.distributed.checkpoint`.

Training pauses while each rank copies its shards. Then a thread writes each rank's file, and rank 0 adds the index and
the manifest, renames the folder, moves the links and prunes.
"""

import functools
import hashlib
import io
import json
import logging
import os
import pickle
import shutil
import struct
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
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
    own_rows,
    read_manifest,
)
from arcring.errors import ArcringError
from arcring.files import sync_path, temporary
from arcring.runtime.world import local

LAG_SECONDS = 30.0  # How long a shared file system may take to show another node's file.

log = logging.getLogger(__name__)


class SaveRequest(NamedTuple):
    """One save: the temporary folder that the ranks write to, and what goes with the tensors."""

    partial: Path
    state: bytes
    step: int
    epoch: int
    best: bool
    diverged: bool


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
        """`spared` is a checkpoint that is never pruned."""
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

        If the weights have `diverged`, this save prunes no checkpoint from before they did.
        """
        self.wait()
        with torch.no_grad():
            if self._snapshot is None or self._snapshot.signature != _signature(tensors):
                self._snapshot = None  # Free the old copies first.
                self._snapshot = Snapshot(tensors)
            self._snapshot.take(tensors)
        content = json.dumps(state).encode() if self._rank == 0 else b""
        request = SaveRequest(temporary(self._run_dir / "saving"), content, step, epoch, best, diverged)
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
        """Errors travel between the ranks as text, so that every rank reports the same one."""
        snapshot = self._snapshot
        assert snapshot is not None
        try:
            partial = self._run_dir / self._broadcast(request.partial.name)
            reports = [None] * dist.get_world_size() if self._rank == 0 else None
            dist.gather_object(_attempt(snapshot.write, partial), reports, 0, self._group)
            cause = self._broadcast(reports and _attempt(self._publish, request, snapshot, reports))
        except Exception as error:
            cause = f"a rank died or did not answer in time ({error})."
        if cause:
            self._snapshot = None  # The index may be missing, so every rank lists its shards again next time.
            if self._rank == 0:
                shutil.rmtree(request.partial, ignore_errors=True)  # The next start removes what is left.
            self._failure = (
                f"could not save step {request.step} in {self._run_dir}: {cause} "
                "Earlier checkpoints are intact, and the same command resumes from the newest."
            )

    def _publish(self, request: SaveRequest, snapshot: "Snapshot", reports: list[Any]) -> None:
        if failures := [report for report in reports if isinstance(report, str)]:
            raise ArcringError(failures[0])
        if any(report.signature != reports[0].signature for report in reports):
            raise ArcringError("the ranks are saving different tensors.")
        snapshot.index = snapshot.index or _index(reports)
        files = {name: entry for report in reports for name, entry in report.files.items()}
        self._publisher.publish(request, files | {METADATA: write_file(request.partial / METADATA, snapshot.index)})

    def _broadcast(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, 0, self._group)
        return box[0]


def _attempt(action: Callable[..., object], *arguments: object) -> object:
    """The action's result, or a sentence that says why it failed."""
    try:
        return action(*arguments)
    except ArcringError as error:
        return str(error)
    except OSError as error:
        return f"{error.strerror or error} on rank {dist.get_rank()}. Free some space, or check the disk."
    except Exception as error:
        return f"{error!r} on rank {dist.get_rank()}."


class _Report(NamedTuple):
    """What a rank wrote. Only a snapshot's first report describes the tensors, since later ones would repeat it."""

    files: Files
    signature: list[tuple]
    shards: list[tuple[str, int, torch.Size, _StorageInfo]]
    """Each one's name, first row, shape and place in the file."""


class Snapshot:
    """CPU copies of this rank's shards. Later saves of the same tensors reuse them.

    `dcp.async_save` copies tensor by tensor and plans each save anew, which pauses training many times as long.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.signature = _signature(tensors)
        self.index = b""  # On rank 0, the content of `.metadata`.
        self._is_reported = False
        # Rank 0 writes all that begins at row 0, so a tensor that is not sharded is stored once.
        rows = {name: own_rows(tensor) for name, tensor in tensors.items()}
        self._first_rows = {name: own.start for name, own in rows.items() if not dist.get_rank() or (own and own.start)}
        shards = {name: local(tensors[name]) for name in self._first_rows}
        self._devices = {shard.device for shard in shards.values() if shard.is_cuda}
        self._copies = {
            name: torch.empty(shard.shape, dtype=shard.dtype, device="cpu", pin_memory=shard.is_cuda)
            for name, shard in shards.items()
        }
        self._values = {name: bytes_of(copy) for name, copy in self._copies.items()}

    def take(self, tensors: dict[str, Tensor]) -> None:
        if shards := [local(tensors[name]) for name in self._copies]:
            torch._foreach_copy_(list(self._copies.values()), shards, non_blocking=True)
        for device in self._devices:
            torch.cuda.current_stream(device).synchronize()

    def write(self, partial: Path) -> _Report:
        partial.mkdir(parents=True, exist_ok=True)
        path, files, shards, offset = partial / f"__{dist.get_rank()}_0.distcp", {}, [], 0
        if self._copies:
            with path.open("wb", buffering=1 << 20) as file:
                for name, copy in self._copies.items():
                    length = _write_archive(file, copy, self._values[name])
                    shards.append((name, self._first_rows[name], copy.shape, _StorageInfo(path.name, offset, length)))
                    offset += length
            files[path.name] = flush_file(path)
        was_reported, self._is_reported = self._is_reported, True
        return _Report(files, [], []) if was_reported else _Report(files, self.signature, shards)


def _signature(tensors: dict[str, Tensor]) -> list[tuple]:
    return [(name, tensor.shape, tensor.dtype, type(tensor), tensor.is_cuda) for name, tensor in tensors.items()]


def _index(reports: list[_Report]) -> bytes:
    """The content of `.metadata`, from the first report of each rank."""
    tensors = {
        name: dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), shape, [])
        for name, shape, dtype, *_ in reports[0].signature
    }
    places = {}
    for name, row, shape, place in (shard for report in reports for shard in report.shards):
        offsets = torch.Size([row, *[0] * len(shape)][: len(shape)])
        tensors[name].chunks.append(dcp.ChunkStorageMetadata(offsets, shape))
        places[dcp.MetadataIndex(name, offsets)] = place
    index = dcp.Metadata({**tensors}, {name: (name,) for name in tensors}, places, version="1.0.0")
    return pickle.dumps(index)


def _write_archive(file: BinaryIO, tensor: Tensor, values: memoryview) -> int:
    """Write what `torch.save` would for a contiguous CPU tensor. Calling it for each tensor takes most of a save."""
    head, blank_tail, crc_places = _frame(tensor.dtype, tensor.shape)
    tail, crc = bytearray(blank_tail), zlib.crc32(values)
    for place in crc_places:
        struct.pack_into("<I", tail, place, crc)
    return file.write(head) + file.write(values) + file.write(tail)


@functools.cache
def _frame(dtype: torch.dtype, shape: torch.Size) -> tuple[bytes, bytes, tuple[int, ...]]:
    """The bytes of an archive before and after its values, and the places in the second part that hold their CRC."""
    torch.save(torch.zeros(shape, dtype=dtype, device="cpu"), stream := io.BytesIO())
    archive = stream.getvalue()
    values = find_values(archive)
    head, tail = archive[: values.start], archive[values.stop :]
    # A zip has the CRC 4 bytes after the values, and again in its directory, 30 bytes before the entry's name.
    return head, tail, (4, tail.rindex(b"archive/data/0") - 30) if values else ()


@dataclass(frozen=True)
class Publisher:
    """Rank 0's part of a save."""

    run_dir: Path
    lease: Lease | None
    keep_last: int
    keep_every: int | None
    spared: Path | None
    trained_on: bytes
    _manifests: dict[Path, Manifest | None] = field(default_factory=dict)
    """Those already read, so that a save does not read every kept checkpoint again."""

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
        paths = folder.numbered(self.run_dir)
        self._manifests.update({path: _own_manifest(path, run_id) for path in paths if path not in self._manifests})
        ours = [(path, manifest) for path in paths if (manifest := self._manifests[path])]
        linked = [folder.link_target(self.run_dir, name) for name in (BEST, *folder.earlier_best_links(self.run_dir))]
        # A step is saved before it is measured, and again if it proves the best. The second save replaces the first.
        replaced = [old for (_, new), old in pairwise(ours) if new.get("best") and new["step"] == old[1]["step"]]
        ours = [each for each in ours if each not in replaced]
        for path, manifest in replaced + (ours[max(self.keep_last, 1) :] if self.keep_last >= 0 else []):
            # The manifest is read again, since a user may have put another checkpoint in this place meanwhile.
            if (
                _may_prune(path, manifest, diverged)
                and path not in (*linked, self.spared)
                and _own_manifest(path, run_id)
            ):
                self._remove(path, manifest)

    def _remove(self, path: Path, manifest: Manifest) -> None:
        self._check_lease()
        del self._manifests[path]
        try:
            _rescue_additions(path, manifest)
            folder.remove(path)
        except FileNotFoundError:
            pass  # Some clusters prune checkpoints themselves.
        except OSError as error:
            log.warning("Could not prune %s: %s.", path, error)


def _own_manifest(path: Path, run_id: str | None) -> Manifest | None:
    """None if the checkpoint is damaged, or is another run's or another program's. The next start reports those."""
    try:
        return read_manifest(path) if run_id_of(path) == run_id else None
    except ArcringError:
        return None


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


def _may_prune(path: Path, manifest: Manifest, diverged: bool) -> bool:
    """A `_force` folder is pruned only if it was kept just for being the best. Users add the suffix to keep one."""
    if diverged and not manifest.get("diverged"):
        return False  # The run may have to go back to it.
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
