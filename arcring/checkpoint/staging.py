"""One rank's data file, kept in memory from save to save. A snapshot is one batched copy into it."""

import functools
import math
import pickle

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from arcring.checkpoint.dcp import Index, Piece, Stored, archive_frame, data_file

_ALIGNMENT = 64  # An archive aligns its values to this, so they stay aligned if the archive is.


def local_part(tensor: Tensor) -> Tensor:
    """This rank's values. Call it under `no_grad`, where `to_local` costs no dispatch."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def first_row(name: str, tensor: Tensor) -> int | None:
    """The row at which this rank's shard starts, or None if every rank has the whole tensor."""
    if not isinstance(tensor, DTensor) or tensor.placements == (Replicate(),):
        return None
    if tensor.placements != (Shard(0),):
        raise ValueError(f"{name} is placed as {tensor.placements}, but checkpoints need Shard(0) on a flat mesh")
    mesh, rows = tensor.device_mesh, tensor.shape[0]
    return min(rows, mesh.get_local_rank() * -(-rows // mesh.size()))


class Snapshot:
    """The file's content for one set of names, shapes and dtypes. Replicated tensors go in rank 0's file."""

    def __init__(self, tensors: dict[str, Tensor], rank: int) -> None:
        self.file = data_file(rank)
        self._signature = _signature(tensors)
        self._index: Index = {}
        size = 0
        for name, tensor in tensors.items():
            shape, row = tuple(local_part(tensor).shape), first_row(name, tensor)
            self._index[name] = Stored(tensor.dtype, tuple(tensor.shape), [])
            if math.prod(shape) and (row is not None or rank == 0):
                length = sum(map(len, archive_frame(tensor.dtype, shape))) + math.prod(shape) * tensor.dtype.itemsize
                self._index[name].pieces.append(Piece(row or 0, shape, self.file, size, length))
                size += length + -length % _ALIGNMENT
        self._names = [name for name, stored in self._index.items() if stored.pieces]
        self._devices = {part.device for name in self._names if (part := local_part(tensors[name])).is_cuda}
        self._buffer = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=bool(self._devices))
        self.content = self._buffer.numpy().data
        self._slots = [self._frame(self._index[name]) for name in self._names]

    def fits(self, tensors: dict[str, Tensor]) -> bool:
        return _signature(tensors) == self._signature

    def take(self, tensors: dict[str, Tensor]) -> None:
        if self._names:
            torch._foreach_copy_(self._slots, [local_part(tensors[name]) for name in self._names], non_blocking=True)
        for device in self._devices:
            torch.cuda.current_stream(device).synchronize()

    @functools.cached_property
    def pickled_index(self) -> bytes:
        return pickle.dumps(self._index)

    def _frame(self, stored: Stored) -> Tensor:
        """Write an archive's fixed bytes, and return the gap between them as a tensor."""
        (piece,) = stored.pieces
        head, tail = archive_frame(stored.dtype, piece.shape)
        start, stop = piece.offset + len(head), piece.offset + piece.length - len(tail)
        self.content[piece.offset : start] = head
        self.content[stop : stop + len(tail)] = tail
        return self._buffer[start:stop].view(stored.dtype).view(piece.shape)


def _signature(tensors: dict[str, Tensor]) -> list[tuple]:
    return [
        (name, tensor.shape, part is tensor, part.shape, part.dtype, part.is_cuda)
        for name, tensor in tensors.items()
        for part in [local_part(tensor)]
    ]
