"""Tasks, and sets of them held as flat arrays."""

import io
import itertools
import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arcring.errors import UserError
from arcring.tasks import hashing

logger = logging.getLogger(__name__)

Grid: TypeAlias = NDArray[np.uint8]  # (height, width), colours 0 to 9
Columns = dict[str, np.ndarray]
"""The flat arrays that index a set of tasks. They are the same in memory and in a pack."""
RECOLOURED = "recoloured_hashes"
"""The one column that older packs lack."""

# Each column's name, with its type and the shape of one row.
PAIR_COLUMNS: dict[str, tuple[str, tuple[int, ...]]] = {
    "cell_starts": ("<i8", ()),
    "input_hashes": ("<u8", ()),
    "pair_hashes": ("<u8", ()),
    "shapes": ("<i4", (4,)),
    "checksums": ("<u4", ()),
    RECOLOURED: ("<u8", (2,)),
}
TASK_COLUMNS: dict[str, tuple[str, tuple[int, ...]]] = {
    "demo_counts": ("<i8", ()),
    "digests": ("u1", (hashing.DIGEST_BYTES,)),
}
TEXT_COLUMNS = ("ids", "families", "keys")
ALL_COLUMNS: dict[str, tuple[str, tuple[int, ...]]] = {
    **PAIR_COLUMNS,
    **TASK_COLUMNS,
    "pair_starts": ("<i8", ()),
    **{f"{name}_starts": ("<i8", ()) for name in TEXT_COLUMNS},
    **{f"{name}_text": ("u1", ()) for name in TEXT_COLUMNS},
}


class Strings(Sequence[str]):
    """One text column. A string is decoded when it is asked for, so a mapped column costs no private memory."""

    def __init__(self, columns: Columns, name: str) -> None:
        self._text, self._starts = columns[f"{name}_text"], columns[f"{name}_starts"]

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        row = range(len(self))[index]
        return self._text[self._starts[row] : self._starts[row + 1]].tobytes().decode(errors="surrogatepass")


class Pair(NamedTuple):
    input: Grid
    output: Grid | None


@dataclass(frozen=True, eq=False)
class Task:
    id: str
    demos: Sequence[Pair]
    tests: Sequence[Pair]
    family: str = ""
    """The sub-folder that the task came from."""

    @property
    def key(self) -> str:
        """A hex hash of the demonstrations in any order. Unlike an id, it names the same task in every set."""
        return hashing.task_key(self.demos)

    @property
    def has_solutions(self) -> bool:
        """Whether there are tests, and every one has an output."""
        return bool(self.tests) and all(pair.output is not None for pair in self.tests)

    @property
    def largest_side(self) -> int:
        return max(max(grid.shape) for pair in (*self.demos, *self.tests) for grid in pair if grid is not None)


class TaskSet(Sequence[Task]):
    """Tasks in order of id, in memory or mapped from a pack. A task's pairs are its demonstrations, then its tests."""

    def __init__(self, cells: np.ndarray, columns: Columns, origin: str = "tasks", fingerprint: str = "") -> None:
        self._cells, self._columns, self._origin = cells, columns, origin
        self.ids: Sequence[str] = Strings(columns, "ids")
        self.families: Sequence[str] = Strings(columns, "families")
        self.keys: Sequence[str] = Strings(columns, "keys")
        self.pair_starts = columns["pair_starts"]  # (tasks + 1,)
        self.demo_counts = columns["demo_counts"]  # (tasks,)
        self.shapes = columns["shapes"]  # (pairs, 4): input height, width, output height, width; 0, 0 for no output
        self.input_hashes = columns["input_hashes"]  # (pairs,), the same under rotation and reflection
        self.pair_hashes = columns["pair_hashes"]  # (pairs,), likewise, of input and output together
        self.fingerprint = fingerprint or hashing.set_fingerprint(columns["digests"])

    @classmethod
    def from_tasks(cls, tasks: Iterable[Task]) -> "TaskSet":
        cells = io.BytesIO()
        columns = index_tasks(tasks, cells)
        return cls(np.frombuffer(cells.getvalue(), np.uint8), columns)

    def __len__(self) -> int:
        return len(self.demo_counts)

    def __getitem__(self, index: int) -> Task:  # type: ignore[override]
        row = range(len(self))[index]
        pairs = [self.pair(pair) for pair in range(self.pair_starts[row], self.pair_starts[row + 1])]
        demos = self.demo_counts[row]
        return Task(self.ids[row], pairs[:demos], pairs[demos:], self.families[row])

    def __iter__(self) -> Iterator[Task]:
        return map(self.__getitem__, range(len(self)))

    def pair(self, index: int) -> Pair:
        """A copy of one pair, by its index over all tasks."""
        height, width, out_height, out_width = self.shapes[index].tolist()
        start, split = int(self._columns["cell_starts"][index]), height * width
        cells = self._cells[start : start + split + out_height * out_width].copy()
        # A check when the pack is opened would make every rank read the whole file, so it is done here.
        if zlib.crc32(cells.data) != self._columns["checksums"][index]:
            task = self.ids[int(np.searchsorted(self.pair_starts, index, side="right")) - 1]
            raise UserError(f"{self._origin}: the grids of task {task!r} are damaged. Copy or pack the source again.")
        output = cells[split:].reshape(out_height, out_width) if out_height else None
        return Pair(cells[:split].reshape(height, width), output)

    def verify(self) -> None:
        """Read every pair, so that damage anywhere in a pack is found now."""
        for index in range(len(self.shapes)):
            self.pair(index)

    @cached_property
    def recoloured_hashes(self) -> NDArray[np.uint64]:
        """(pairs, 2): as `input_hashes` and `pair_hashes`, and also the same under recolouring."""
        if RECOLOURED in self._columns:
            return self._columns[RECOLOURED]
        logger.info(
            "%s is an older pack, so each pair is read to find copies. Packing it again saves that.", self._origin
        )
        hashes = (hashing.recoloured_hashes(self.pair(index)) for index in range(len(self.shapes)))
        return np.fromiter(hashes, np.dtype((np.uint64, 2)), len(self.shapes))

    @property
    def owners(self) -> np.ndarray:
        """(pairs,): the task that each pair belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.pair_starts))

    @property
    def largest_sides(self) -> np.ndarray:
        """(tasks,): the largest side of any grid of each task."""
        return np.maximum.reduceat(self.shapes.ravel(), 4 * self.pair_starts[:-1])

    @property
    def test_counts(self) -> np.ndarray:
        """(tasks,): the number of test inputs of each task."""
        return np.diff(self.pair_starts) - self.demo_counts

    @property
    def test_pairs(self) -> np.ndarray:
        """The indices of the pairs that are tests."""
        counts = self.test_counts
        return np.arange(counts.sum()) + np.repeat(self.pair_starts[1:] - np.cumsum(counts), counts)

    @cached_property
    def has_solutions(self) -> bool:
        """Whether there are tests, and every one has an output."""
        heights = self.shapes[self.test_pairs, 2]
        return bool(len(heights) and heights.all())

    def select(self, task_indices: Iterable[int]) -> "TaskSet":
        """These tasks, still in order of id. Their grids are shared with this set, not copied."""
        rows = np.unique(np.arange(len(self))[np.fromiter(task_indices, np.int64)])
        return self if len(rows) == len(self) else TaskSet(self._cells, _take_tasks(self._columns, rows), self._origin)

    def without_solutions(self) -> "TaskSet":
        """The same tasks with no trace of their test outputs."""
        # A selection shares its cells with other tasks, so it is rebuilt even if its own tests have no outputs.
        own_cells = np.dot(self.shapes[:, ::2].ravel().astype(np.int64), self.shapes[:, 1::2].ravel())
        if own_cells == len(self._cells) and not self.shapes[self.test_pairs, 2].any():
            return self
        return TaskSet.from_tasks(replace(task, tests=[Pair(pair.input, None) for pair in task.tests]) for task in self)


def index_tasks(tasks: Iterable[Task], cells: BinaryIO) -> Columns:
    """Append the grids to `cells` as the tasks arrive, and return their index, in order of id."""
    layout = PAIR_COLUMNS | TASK_COLUMNS
    buffers = {name: bytearray() for name in layout}
    texts: list[tuple[str, str, str]] = []
    pair_counts = []
    base = cells.tell()
    for task in tasks:
        pairs = [_write_pair(pair, cells, base) for pair in (*task.demos, *task.tests)]
        rows: dict[str, list] = {name: [pair[name] for pair in pairs] for name in PAIR_COLUMNS}
        rows["demo_counts"] = [len(task.demos)]
        rows["digests"] = list(hashing.task_digest(task.id, task.demos, task.tests))
        for name, (dtype, _) in layout.items():
            buffers[name] += np.array(rows[name], dtype).tobytes()
        texts.append((task.id, task.family, task.key))
        pair_counts.append(len(pairs))
    columns = {name: np.frombuffer(buffers[name], dtype).reshape(-1, *row) for name, (dtype, row) in layout.items()}
    columns["pair_starts"] = _starts_of(pair_counts)
    for position, name in enumerate(TEXT_COLUMNS):
        columns |= _text_columns(name, (text[position] for text in texts))
    return _take_tasks(columns, _order_by_id([text[0] for text in texts]))


def _write_pair(pair: Pair, cells: BinaryIO, base: int) -> dict[str, object]:
    content = b"".join(grid.astype(np.uint8, copy=False).tobytes() for grid in pair if grid is not None)
    start = cells.tell() - base
    cells.write(content)
    input_hash, pair_hash = hashing.symmetric_hashes(pair)
    return {
        "cell_starts": start,
        "input_hashes": input_hash,
        "pair_hashes": pair_hash,
        RECOLOURED: hashing.recoloured_hashes(pair),
        "shapes": (*pair.input.shape, *((0, 0) if pair.output is None else pair.output.shape)),
        "checksums": zlib.crc32(content),
    }


def _order_by_id(ids: list[str]) -> np.ndarray:
    order = sorted(range(len(ids)), key=ids.__getitem__)
    for before, after in itertools.pairwise(order):
        if ids[before] == ids[after]:
            raise UserError(f"two tasks have the id {ids[before]!r}. Give each task its own id.")
    return np.array(order, np.int64)


def _text_columns(name: str, strings: Iterable[str]) -> Columns:
    encoded = [string.encode(errors="surrogatepass") for string in strings]
    return {
        f"{name}_text": np.frombuffer(b"".join(encoded), np.uint8),
        f"{name}_starts": _starts_of([len(string) for string in encoded]),
    }


def _starts_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where each of these consecutive runs starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]).astype("<i8")


def _take_tasks(columns: Columns, rows: np.ndarray) -> Columns:
    """The index of the tasks `rows`, in that order. It points into the same cells."""
    taken = {name: columns[name][rows] for name in TASK_COLUMNS}
    taken["pair_starts"], pairs = _take_runs(columns["pair_starts"], rows)
    taken |= {name: columns[name][pairs] for name in PAIR_COLUMNS if name in columns}
    for name in TEXT_COLUMNS:
        taken[f"{name}_starts"], characters = _take_runs(columns[f"{name}_starts"], rows)
        taken[f"{name}_text"] = columns[f"{name}_text"][characters]
    return taken


def _take_runs(starts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The new starts of the runs `rows`, and the old positions of their items."""
    lengths = starts[rows + 1] - starts[rows]
    new_starts = _starts_of(lengths)
    return new_starts, np.arange(new_starts[-1]) + np.repeat(starts[rows] - new_starts[:-1], lengths)
