"""Opening a checkpoint or an export: its manifest, the checks of its files, and its tensors."""

import base64
import errno
import functools
import hashlib
import io
import json
import pickle
import struct
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from arcring.errors import ArcringError, UserError
from arcring.runtime.world import local, shard_rows

FORMAT = 1
MANIFEST = "manifest.json"
METADATA = ".metadata"
STATE = "arcring_state.json"
EXPORT_CONFIG = "config.json"
EXPORT_WEIGHTS = "model.safetensors"
EXPORT_KIND = "arcring export"
TRANSFORMERS_RECORD = "arcring.json"
TRAINED_ON = "trained_on.bin"

Manifest = dict[str, Any]
Files = dict[str, dict[str, Any]]  # Each file's size and checksum, by name.

_DAMAGE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO, errno.ESTALE)

# What `.metadata` may refer to.
_ALLOWED_GLOBALS = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "ChunkStorageMetadata", "TensorStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


class Unusable(UserError):
    """A checkpoint that is passed over for an older one."""

    cause: str


class CheckpointVanished(Unusable):
    """The folder was pruned or replaced while it was being read."""

    def __init__(self, folder: Path, cause: str = "it was removed or replaced while it was being read") -> None:
        super().__init__(f"cannot use {folder}: {cause}. Try again, or name the run folder to get its newest.")
        self.cause = cause


class CheckpointDamaged(Unusable):
    """The folder does not hold what its manifest says."""

    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"{folder} is damaged: {cause}. Restore it from a copy, or use another checkpoint.")
        self.cause = cause


class NewerFormat(UserError):
    """A later version of arcring wrote the folder."""


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Classify an OSError: the folder has vanished, it is damaged, or it cannot be accessed."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DAMAGE_ERRNOS:
            kind = UserError if isinstance(error, PermissionError) else ArcringError
            raise kind(f"cannot read {folder}: {error}. Check its permissions and its disk.") from error
        if not folder.exists():
            raise CheckpointVanished(folder) from error
        name = Path(error.filename).name if error.filename else "a file"
        raise CheckpointDamaged(folder, f"{name} cannot be read ({error.strerror})") from error


def read_manifest(folder: Path, name: str = MANIFEST) -> Manifest:
    with reading(folder):
        content = (folder / name).read_bytes()
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointDamaged(folder, f"{name} is not JSON") from error
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise CheckpointDamaged(folder, f"{name} gives no format")
    if manifest["format"] > FORMAT:
        raise NewerFormat(
            f"{folder} has format {manifest['format']}, which is newer than the format {FORMAT} "
            "that this version reads. Upgrade arcring."
        )
    if manifest.get("checksum") != manifest_checksum(manifest):
        raise CheckpointDamaged(folder, f"{name} does not match its checksum")
    if not _is_well_formed(manifest):
        raise CheckpointDamaged(folder, f"{name} lacks the step or the epoch, or has a bad list of files")
    return manifest


def check_sizes(folder: Path, manifest: Manifest) -> None:
    for name, entry in manifest["files"].items():
        with reading(folder):
            size = (folder / name).stat().st_size
        if size != entry["size"]:
            raise CheckpointDamaged(folder, f"{name} has {size} bytes, not {entry['size']}")


def check_contents(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        if name not in manifest["files"]:
            raise CheckpointDamaged(folder, f"its manifest does not list {name}")
        with reading(folder), (folder / name).open("rb") as file:
            if checksum_label(hashlib.file_digest(file, "sha256")) != manifest["files"][name]["checksum"]:
                raise CheckpointDamaged(folder, f"{name} does not match its checksum")


def checksum_label(digest: Any) -> str:
    return f"sha256:{digest.hexdigest()}"


def manifest_checksum(manifest: Manifest) -> str:
    fields = {key: value for key, value in manifest.items() if key != "checksum"}
    return checksum_label(hashlib.sha256(json.dumps(fields, sort_keys=True).encode()))


def _is_well_formed(manifest: Manifest) -> bool:
    files = manifest.get("files")
    return (
        all(isinstance(manifest.get(key), int | float) for key in ("step", "epoch"))
        and isinstance(files, dict)
        and all(_is_file_entry(name, entry) for name, entry in files.items())
    )


def _is_file_entry(name: str, entry: Any) -> bool:
    """A name must not lead out of the folder. Size 0 is refused, because pipes and devices report it."""
    if name in ("", ".", "..") or "/" in name or not name.isprintable() or not isinstance(entry, dict):
        return False
    return isinstance(entry.get("size"), int) and entry["size"] > 0 and "checksum" in entry


class Checkpoint(ABC):
    """Named tensors and a JSON state. Nothing here needs a process group or changes a file."""

    is_export: bool
    state: dict[str, Any]
    shapes: dict[str, torch.Size]
    trained_on: bytes
    """The keys of the pairs that the weights were trained on. Older weights have none."""

    def __init__(self, path: Path, manifest: Manifest, verify: bool) -> None:
        check_sizes(path, manifest)
        if verify:
            check_contents(path, manifest, manifest["files"])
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
        self._fill(tensors)

    def read(self, prefix: str) -> dict[str, Tensor]:
        """Whole CPU tensors whose names start with `prefix`, named without it."""
        tensors = self._read([name for name in self.shapes if name.startswith(prefix)])
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    def weight_names(self, averaged: bool) -> dict[str, str]:
        """The stored name of each of the model's tensors. With `averaged`, that of its moving average if it has one."""
        prefixes = ("model.", "ema.") if averaged else ("model.",)
        return {name.removeprefix(each): name for each in prefixes for name in self.shapes if name.startswith(each)}

    def weights(self, averaged: bool = True) -> dict[str, Tensor]:
        stored = self.weight_names(averaged)
        tensors = self._read(stored.values())
        return {name: tensors[stored_name] for name, stored_name in stored.items()}

    @abstractmethod
    def _read(self, names: Iterable[str]) -> dict[str, Tensor]: ...

    @abstractmethod
    def _fill(self, tensors: Mapping[str, Tensor]) -> None: ...


def own_rows(tensor: Tensor) -> range:
    """The rows of a tensor that this rank holds. A scalar counts as one row."""
    rows = tensor.shape[0] if tensor.ndim else 1
    if not isinstance(tensor, DTensor) or tensor.placements == (Replicate(),):
        return range(rows)
    if tensor.placements != (Shard(0),):
        raise ValueError(f"a checkpoint holds tensors that are split by rows, not as {tensor.placements}")
    return shard_rows(rows, tensor.device_mesh.get_local_rank(), tensor.device_mesh.size())


class _Piece(NamedTuple):
    """Some rows of a stored tensor, and the place of their `torch.save` archive."""

    rows: range
    file: str
    offset: int
    length: int


class Sharded(Checkpoint):
    """A folder that a run saved.

    The values are read straight from their archives. `dcp.load` would unpickle each, which takes many times as long.
    """

    is_export = False

    def __init__(self, path: Path, verify: bool = True) -> None:
        super().__init__(path, read_manifest(path), verify)
        check_contents(path, self.manifest, (STATE, METADATA))
        with reading(path):
            state, metadata = (path / STATE).read_bytes(), (path / METADATA).read_bytes()
            self.trained_on = (path / TRAINED_ON).read_bytes() if TRAINED_ON in self.manifest["files"] else b""
        try:
            self.state = dict(json.loads(state))
            index = _Unpickler(io.BytesIO(metadata)).load()
            self._pieces = _pieces(index, self.manifest["files"])
            self._dtypes = {name: stored.properties.dtype for name, stored in index.state_dict_metadata.items()}
        except MemoryError:
            raise
        except Exception as error:  # A bad pickle can raise anything.
            raise CheckpointDamaged(path, f"{METADATA} or {STATE} cannot be used ({error})") from error
        self.shapes = {name: stored.size for name, stored in index.state_dict_metadata.items()}
        self._values: dict[tuple, range] = {}  # Archives of one dtype and shape have their values in the same place.

    def _read(self, names: Iterable[str]) -> dict[str, Tensor]:
        tensors = {name: torch.empty(self.shapes[name], dtype=self._dtypes[name], device="cpu") for name in names}
        self._fill(tensors)
        return tensors

    def _fill(self, tensors: Mapping[str, Tensor]) -> None:
        with reading(self.path), ExitStack() as stack:
            opened = functools.cache(lambda name: stack.enter_context((self.path / name).open("rb")))
            for name, tensor in tensors.items():
                own, target = own_rows(tensor), local(tensor)
                values = torch.empty(target.shape, dtype=self._dtypes[name], device="cpu")
                content, row_bytes = bytes_of(values), values.nbytes // max(len(own), 1)
                for piece in self._pieces[name]:
                    start, stop = max(own.start, piece.rows.start), min(own.stop, piece.rows.stop)
                    if start < stop:
                        part = content[(start - own.start) * row_bytes : (stop - own.start) * row_bytes]
                        self._read_into(part, opened(piece.file), name, piece, start)
                target.copy_(values)

    def _read_into(self, part: memoryview, file: io.BufferedReader, name: str, piece: _Piece, row: int) -> None:
        """Fill `part` with a piece's values from this row on."""
        dtype, row_shape = self._dtypes[name], self.shapes[name][1:]
        row_bytes, key = dtype.itemsize * row_shape.numel(), (dtype, len(piece.rows), row_shape, piece.length)
        try:
            if key not in self._values:
                file.seek(piece.offset)
                self._values[key] = find_values(file.read(piece.length))
            file.seek(piece.offset + self._values[key].start + (row - piece.rows.start) * row_bytes)
            if len(self._values[key]) != len(piece.rows) * row_bytes or file.readinto(part) < len(part):
                raise ValueError("its size is wrong")
        except (ValueError, KeyError, zipfile.BadZipFile, struct.error) as error:
            raise CheckpointDamaged(self.path, f"a tensor cannot be read ({name}: {error})") from error


def find_values(archive: bytes) -> range:
    """Where a tensor's values lie in its `torch.save` archive, which is a zip file."""
    with zipfile.ZipFile(io.BytesIO(archive)) as entries:
        entry = entries.getinfo("archive/data/0")
    # An entry's header has 30 bytes. It ends with the lengths of the two fields that come before the content.
    start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", archive, entry.header_offset + 26))
    return range(start, start + entry.file_size)


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.view(-1).view(torch.uint8).numpy().data


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return super().find_class(module, name)


def _pieces(index: Any, files: Container[str]) -> dict[str, list[_Piece]]:
    """Each tensor's pieces, from torch's `Metadata`. They must lie in `files`, and hold every row once."""
    places = {(key.fqn, key.offset): place for key, place in index.storage_data.items()}
    pieces: dict[str, list[_Piece]] = {}
    for name, stored in index.state_dict_metadata.items():
        pieces[name], row = [], 0
        chunks = sorted((chunk for chunk in stored.chunks if chunk.sizes.numel()), key=lambda chunk: chunk.offsets)
        if sum(chunk.sizes.numel() for chunk in chunks) != stored.size.numel():
            raise ValueError(f"the shards of {name} do not add up to its shape")
        for chunk in chunks:
            place, rows = places[name, chunk.offsets], range(row, row + chunk.sizes[:1].numel())
            if place.relative_path not in files:
                raise ValueError(f"{name} is in {place.relative_path}, which the manifest does not list")
            if sum(chunk.offsets) != row or chunk.sizes[1:] != stored.size[1:]:
                raise ValueError(f"the shards of {name} are not consecutive rows")
            pieces[name].append(_Piece(rows, place.relative_path, place.offset, place.length))
            row = rows.stop
    return pieces


class Export(Checkpoint):
    """A folder that `arcring export` wrote."""

    is_export = True

    def __init__(self, path: Path, verify: bool = True) -> None:
        super().__init__(path, read_manifest(path, EXPORT_CONFIG), verify)
        if not isinstance(self.manifest.get("state"), dict) or EXPORT_WEIGHTS not in self.manifest["files"]:
            raise CheckpointDamaged(path, f"{EXPORT_CONFIG} lacks the state or does not list {EXPORT_WEIGHTS}")
        self.state, self.trained_on = self.manifest["state"], base64.b64decode(self.manifest.get("trained_on", ""))
        with self._open() as file:
            names = file.keys()
            self.shapes = {f"model.{name}": torch.Size(file.get_slice(name).get_shape()) for name in names}

    def _read(self, names: Iterable[str]) -> dict[str, Tensor]:
        with self._open() as file:
            return {name: file.get_tensor(name.removeprefix("model.")).clone() for name in names}

    def _fill(self, tensors: Mapping[str, Tensor]) -> None:
        with self._open() as file:
            for name, tensor in tensors.items():
                rows, whole = own_rows(tensor), torch.atleast_1d(file.get_tensor(name.removeprefix("model.")))
                torch.atleast_1d(local(tensor)).copy_(whole[rows.start : rows.stop])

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


class TransformersFolder(Checkpoint):
    """A pretrained model as it is, so it holds no tensors of ours. An export also has the record of its run."""

    is_export = True

    def __init__(self, path: Path) -> None:
        settings = {"dropout": 0.0, "train_data": []}
        state = {"format": 1, "sampler": 1, "run_id": "", "settings": settings, "config": None, "config_values": {}}
        state |= {"data_fingerprint": "", "task_keys": [], "init_from": None}
        manifest = {"step": 0, "epoch": 0, "files": {}, "checksum": "", "state": state}
        if (path / TRANSFORMERS_RECORD).exists():
            manifest = read_manifest(path, TRANSFORMERS_RECORD)
        super().__init__(path, manifest, verify=False)
        self.shapes, self.trained_on = {}, base64.b64decode(self.manifest.get("trained_on", ""))
        self.state = self.manifest["state"] | {"base_fingerprint": None}
        self.state["settings"] |= {"pretrained": str(path), "lora_rank": 0, "lora_alpha": None}

    def _read(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {}

    def _fill(self, tensors: Mapping[str, Tensor]) -> None:
        pass


def is_saved(folder: Path) -> bool:
    """Whether arcring saved this folder. Either file is enough, so a damaged checkpoint is still recognised."""
    return (folder / MANIFEST).exists() or (folder / STATE).exists()


def is_export(folder: Path) -> bool:
    """A run folder and other libraries' models have a config.json too, so the content decides."""
    try:
        return json.loads((folder / EXPORT_CONFIG).read_bytes())["kind"] == EXPORT_KIND
    except (OSError, ValueError, KeyError, TypeError):
        return False
