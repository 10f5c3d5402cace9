"""The files of torch's distributed checkpoint format, for tensors that are split by rows.

A data file is a run of `torch.save` archives, one for each piece of a tensor. `.metadata` is a pickle that says where
each piece lies. An archive's bytes around the values depend only on dtype and shape, so they are made once.
"""

import functools
import io
import math
import pickle
import struct
import zipfile
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

METADATA = ".metadata"

Shape = tuple[int, ...]

_ALLOWED_GLOBALS = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class Piece(NamedTuple):
    """Consecutive rows of a tensor, and the place of their archive. A scalar counts as one row."""

    first_row: int
    shape: Shape
    file: str
    offset: int
    length: int


class Stored(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    pieces: list[Piece]


Index = dict[str, Stored]


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def count_rows(shape: Shape) -> int:
    return shape[0] if shape else 1


@functools.cache
def archive_frame(dtype: torch.dtype, shape: Shape) -> tuple[bytes, bytes]:
    """What `torch.save` writes before and after a tensor's values.

    The zip's CRC of the values goes stale. `torch.load` ignores it, as `torch.serialization.set_crc32_options` says.
    """
    stream = io.BytesIO()
    torch.save(torch.zeros(shape, dtype=dtype, device="cpu"), stream)
    archive = stream.getvalue()
    values = find_values(archive)
    return archive[: values.start], archive[values.stop :]


def find_values(archive: bytes | bytearray) -> range:
    """Where a tensor's values lie in its archive. The archive's pickle is never opened."""
    with zipfile.ZipFile(io.BytesIO(archive)) as entries:
        (entry,) = (entry for entry in entries.infolist() if entry.filename.endswith("/data/0"))
    # A zip entry's header is 30 bytes. It ends with the lengths of the two fields that precede the content.
    start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", archive, entry.header_offset + 26))
    return range(start, start + entry.file_size)


def encode_index(parts: Iterable[Index]) -> bytes:
    """The content of `.metadata`, from each rank's index."""
    tensors: dict[str, Any] = {}
    places = {}
    for part in parts:
        for name, (dtype, shape, pieces) in part.items():
            if name not in tensors:
                tensors[name] = TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), [])
            chunks = tensors[name].chunks
            for piece in pieces:
                offsets = torch.Size([piece.first_row] + [0] * (len(shape) - 1) if shape else [])
                places[MetadataIndex(name, offsets, len(chunks))] = _StorageInfo(piece.file, piece.offset, piece.length)
                chunks.append(ChunkStorageMetadata(offsets, torch.Size(piece.shape)))
    for name, tensor in tensors.items():
        if sum(chunk.sizes.numel() for chunk in tensor.chunks) != tensor.size.numel():
            raise ValueError(f"the ranks' shards of {name} do not add up to its shape")
    paths = {name: (name,) for name in tensors}  # torch's converters rebuild the dict from these.
    return pickle.dumps(Metadata(tensors, planner_data=paths, storage_data=places, version="1.0.0"), protocol=4)


def decode_index(content: bytes, files: Container[str]) -> Index:
    """Read `.metadata` without running code from it. Its pieces must lie in `files` and cover every tensor."""
    metadata = _Unpickler(io.BytesIO(content)).load()
    places = {(key.fqn, key.offset): place for key, place in metadata.storage_data.items()}
    index = {}
    for name, tensor in metadata.state_dict_metadata.items():
        shape, pieces, row = tuple(tensor.size), [], 0
        for chunk in sorted(tensor.chunks, key=lambda chunk: chunk.offsets):
            place = places[name, chunk.offsets]
            if place.relative_path not in files:
                raise ValueError(f"{name} lies in {place.relative_path}, which the manifest does not list")
            if sum(chunk.offsets) != row or chunk.sizes[1:] != shape[1:]:
                raise ValueError(f"the pieces of {name} are not consecutive rows")
            pieces.append(Piece(row, tuple(chunk.sizes), place.relative_path, place.offset, place.length))
            row += count_rows(chunk.sizes)
        if math.prod(shape) and row != count_rows(shape):
            raise ValueError(f"the pieces of {name} do not cover it")
        index[name] = Stored(tensor.properties.dtype, shape, pieces)
    return index


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return super().find_class(module, name)
