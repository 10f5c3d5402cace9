"""An opened checkpoint or export, and its tensors."""

import json
import math
import struct
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from arcring.checkpoint.dcp import METADATA, Piece, Shape, count_rows, decode_index, find_values
from arcring.checkpoint.manifest import (
    MANIFEST,
    STATE,
    CheckpointDamaged,
    CheckpointVanished,
    Manifest,
    check_contents,
    check_sizes,
    read_checked,
    read_manifest,
    reading,
)
from arcring.checkpoint.staging import first_row, local_part
from arcring.errors import UserError

EXPORT_CONFIG = "config.json"
EXPORT_WEIGHTS = "model.safetensors"
EXPORT_KIND = "arcring export"


class Checkpoint(ABC):
    """Named tensors and a JSON state. Nothing here needs a process group or changes a file."""

    is_export: bool
    state: dict[str, Any]
    shapes: dict[str, torch.Size]

    def __init__(self, path: Path, manifest: Manifest, verify: bool) -> None:
        check_sizes(path, manifest)
        if verify:
            check_contents(path, manifest)
        self.path = path
        self.manifest = manifest
        self.step: int = manifest["step"]
        self.epoch: int = manifest["epoch"]
        self.identity: str = manifest["checksum"][-16:]

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill whole tensors, or this rank's shards of DTensors, in place."""
        for name, tensor in tensors.items():
            if name not in self.shapes:
                raise UserError(f"{self.path} has no tensor {name}. Use the settings that it was saved with.")
            if tensor.shape != self.shapes[name]:
                raise UserError(
                    f"{self.path} holds {name} with shape {list(self.shapes[name])}, not {list(tensor.shape)}. "
                    "Use the settings that it was saved with."
                )
        self._fill({name: (first_row(name, tensor) or 0, local_part(tensor)) for name, tensor in tensors.items()})

    def read(self, prefix: str) -> dict[str, Tensor]:
        """Whole CPU tensors whose names start with `prefix`, named without it."""
        tensors = self._read([name for name in self.shapes if name.startswith(prefix)])
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    def weights(self, averaged: bool = True) -> dict[str, Tensor]:
        """The averaged weights if there are any and they are wanted, else the trained ones."""
        return (averaged and self.read("ema.")) or self.read("model.")

    @abstractmethod
    def _read(self, names: list[str]) -> dict[str, Tensor]: ...

    @abstractmethod
    def _fill(self, targets: dict[str, tuple[int, Tensor]]) -> None:
        """Fill each tensor with the stored rows from the given one on."""


class Sharded(Checkpoint):
    """A folder that a run saved."""

    is_export = False

    def __init__(self, path: Path, verify: bool = True) -> None:
        super().__init__(path, read_manifest(path), verify)
        state, metadata = (read_checked(path, self.manifest, name) for name in (STATE, METADATA))
        try:
            self.state = dict(json.loads(state))
            self._index = decode_index(metadata, self.manifest["files"])
        except MemoryError:
            raise
        except Exception as error:  # A bad pickle can raise anything.
            raise CheckpointDamaged(path, f"{METADATA} or {STATE} cannot be used ({error})") from error
        self.shapes = {name: torch.Size(stored.shape) for name, stored in self._index.items()}
        self._values: dict[tuple[torch.dtype, Shape, int], range] = {}

    def _read(self, names: list[str]) -> dict[str, Tensor]:
        tensors = {name: torch.empty(self.shapes[name], dtype=self._index[name].dtype, device="cpu") for name in names}
        self.load(tensors)
        return tensors

    def _fill(self, targets: dict[str, tuple[int, Tensor]]) -> None:
        with reading(self.path), ExitStack() as stack:
            files: dict[str, BinaryIO] = {}
            for name, (row, target) in targets.items():
                stored = self._index[name]
                for piece in stored.pieces:
                    if piece.first_row - count_rows(target.shape) < row < piece.first_row + count_rows(piece.shape):
                        if piece.file not in files:
                            files[piece.file] = stack.enter_context((self.path / piece.file).open("rb"))
                        _copy_rows(target, row, self._decode(files[piece.file], piece, stored.dtype), piece.first_row)

    def _decode(self, file: BinaryIO, piece: Piece, dtype: torch.dtype) -> Tensor:
        key = (dtype, piece.shape, piece.length)
        try:
            archive = bytearray(piece.length)
            file.seek(piece.offset)
            if file.readinto(archive) != piece.length:  # type: ignore[attr-defined]
                raise ValueError("the file ends early")
            if key not in self._values:
                self._values[key] = find_values(archive)
            values, count = self._values[key], math.prod(piece.shape)
            if len(values) != count * dtype.itemsize:
                raise ValueError("its size is wrong")
            return torch.frombuffer(archive, dtype=dtype, count=count, offset=values.start).view(piece.shape)
        except (ValueError, zipfile.BadZipFile, struct.error) as error:
            raise CheckpointDamaged(self.path, f"{piece.file} has no tensor at {piece.offset} ({error})") from error


class Export(Checkpoint):
    """A folder that `arcring export` wrote."""

    is_export = True

    def __init__(self, path: Path, verify: bool = True) -> None:
        super().__init__(path, read_manifest(path, EXPORT_CONFIG), verify)
        if not isinstance(self.manifest.get("state"), dict) or EXPORT_WEIGHTS not in self.manifest["files"]:
            raise CheckpointDamaged(path, f"{EXPORT_CONFIG} lacks the state or does not list {EXPORT_WEIGHTS}")
        self.state = self.manifest["state"]
        with self._open() as file:
            names = file.keys()
            self.shapes = {f"model.{name}": torch.Size(file.get_slice(name).get_shape()) for name in names}

    def _read(self, names: list[str]) -> dict[str, Tensor]:
        with self._open() as file:
            return {name: file.get_tensor(name.removeprefix("model.")).clone() for name in names}

    def _fill(self, targets: dict[str, tuple[int, Tensor]]) -> None:
        with self._open() as file:
            for name, (row, target) in targets.items():
                _copy_rows(target, row, file.get_tensor(name.removeprefix("model.")), 0)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with reading(self.path):
            (self.path / EXPORT_WEIGHTS).open("rb").close()  # The library's errors carry no errno.
            try:
                with safe_open(self.path / EXPORT_WEIGHTS, "pt") as file:
                    if read_manifest(self.path, EXPORT_CONFIG)["checksum"] != self.manifest["checksum"]:
                        raise CheckpointVanished(self.path)
                    yield file
            except SafetensorError as error:
                raise CheckpointDamaged(self.path, f"{EXPORT_WEIGHTS} cannot be used ({error})") from error


def is_saved(folder: Path) -> bool:
    """Is this a checkpoint of ours, sound or not? Either file shows it, so losing one does not disown the folder."""
    return (folder / MANIFEST).exists() or (folder / STATE).exists()


def is_export(folder: Path) -> bool:
    """A run folder and other libraries' models have a config.json too, so the content decides."""
    try:
        return json.loads((folder / EXPORT_CONFIG).read_bytes())["kind"] == EXPORT_KIND
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _copy_rows(target: Tensor, target_row: int, source: Tensor, source_row: int) -> None:
    """Copy the rows that two parts of one tensor have in common, given the row at which each starts."""
    if target_row == source_row and target.shape == source.shape:
        target.copy_(source)
        return
    start, stop = max(target_row, source_row), min(target_row + len(target), source_row + len(source))
    if start < stop:
        target[start - target_row : stop - target_row].copy_(source[start - source_row : stop - source_row])
