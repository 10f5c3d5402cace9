"""Hashes of grids and tasks. Checkpoints and packs store them, so none of these may ever change."""

import hashlib
import struct
from collections.abc import Callable, Iterable

import numpy as np

GridPair = tuple[np.ndarray, np.ndarray | None]
DIGEST_BYTES = 16
_NOT_BLACK = bytes(range(1, 10))
_SHAPE = struct.Struct("<HH")


def task_key(demos: Iterable[GridPair]) -> str:
    """A hex hash of demonstrations, whatever their order."""
    return _digest(b"".join(sorted(_digest(_pair_bytes(pair)) for pair in demos))).hex()


def task_digest(task_id: str, demos: Iterable[GridPair], tests: Iterable[GridPair]) -> bytes:
    """A hash of a task's id and of all its grids, in their order."""
    parts = [task_id.encode(errors="surrogatepass"), *(b"".join(map(_pair_bytes, pairs)) for pairs in (demos, tests))]
    return _digest(b"".join(map(_digest, parts)))


def set_fingerprint(digests: np.ndarray) -> str:
    """A hex hash of the `task_digest` of each task, given in order of id."""
    return hashlib.blake2b(np.ascontiguousarray(digests).data, digest_size=DIGEST_BYTES).hexdigest()


def symmetric_hashes(pair: GridPair) -> tuple[int, int]:
    """64-bit hashes of the input and of the whole pair, each the same under the 8 rotations and reflections."""
    return _least_hashes(pair, bytes)


def recoloured_hashes(pair: GridPair) -> tuple[int, int]:
    """As `symmetric_hashes`, and also the same under each permutation of the colours that leaves black alone."""
    return _least_hashes(pair, _in_order_of_appearance)


def _least_hashes(pair: GridPair, recolour: Callable[[bytes], bytes]) -> tuple[int, int]:
    """The hashes of the orientation whose bytes come first, once `recolour` has been applied to its cells."""
    split, shape = _SHAPE.size, pair[0].shape
    shapes = [_SHAPE.pack(*shape), _SHAPE.pack(*shape[::-1])]  # The bytes begin with these, so the larger cannot win.
    transforms = [transform for transform in range(8) if shapes[transform >> 2] == min(shapes)]
    given = {transform: _grid_bytes(_dihedral(pair[0], transform)) for transform in transforms}
    inputs = {transform: grid[:split] + recolour(grid[split:]) for transform, grid in given.items()}
    first, answers = min(inputs.values()), []
    for transform, grid in inputs.items():
        if grid == first:  # For a symmetric input several transforms give the minimum. The output breaks the tie.
            output = _grid_bytes(None if pair[1] is None else _dihedral(pair[1], transform))
            answers.append(output[:split] + recolour(given[transform][split:] + output[split:])[pair[0].size :])
    return int.from_bytes(_digest(first)[:8], "little"), int.from_bytes(_digest(first + min(answers))[:8], "little")


def _in_order_of_appearance(cells: bytes) -> bytes:
    colours = bytes(sorted(filter(cells.__contains__, _NOT_BLACK), key=cells.find))
    return cells.translate(bytes.maketrans(colours, _NOT_BLACK[: len(colours)]))


def _dihedral(grid: np.ndarray, transform: int) -> np.ndarray:
    return (grid.T if transform & 4 else grid)[:: -1 if transform & 2 else 1, :: -1 if transform & 1 else 1]


def _pair_bytes(pair: GridPair) -> bytes:
    return _grid_bytes(pair[0]) + _grid_bytes(pair[1])


def _grid_bytes(grid: np.ndarray | None) -> bytes:
    if grid is None:
        return _SHAPE.pack(0, 0)
    return _SHAPE.pack(*grid.shape) + grid.astype(np.uint8, copy=False).tobytes()


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=DIGEST_BYTES).digest()
