"""The flat arrays that index a set of tasks. They are the same in memory and in a pack."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from arcring.tasks.hashing import DIGEST_BYTES

Columns = dict[str, np.ndarray]

# Name: (type, shape of one row).
PAIR_COLUMNS: dict[str, tuple[str, tuple[int, ...]]] = {
    "cell_starts": ("<i8", ()),
    "input_hashes": ("<u8", ()),
    "pair_hashes": ("<u8", ()),
    "shapes": ("<i4", (4,)),
    "checksums": ("<u4", ()),
}
TASK_COLUMNS: dict[str, tuple[str, tuple[int, ...]]] = {"demo_counts": ("<i8", ()), "digests": ("u1", (DIGEST_BYTES,))}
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

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Strings | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


def text_columns(name: str, strings: Iterable[str]) -> Columns:
    encoded = [string.encode(errors="surrogatepass") for string in strings]
    return {
        f"{name}_text": np.frombuffer(b"".join(encoded), np.uint8),
        f"{name}_starts": starts_of([len(string) for string in encoded]),
    }


def starts_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where each of these consecutive runs starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]).astype("<i8")


def take_tasks(columns: Columns, rows: np.ndarray) -> Columns:
    """The index of the tasks `rows`, in that order. It points into the same cells."""
    taken = {name: columns[name][rows] for name in TASK_COLUMNS}
    taken["pair_starts"], pairs = _take_runs(columns["pair_starts"], rows)
    taken |= {name: columns[name][pairs] for name in PAIR_COLUMNS}
    for name in TEXT_COLUMNS:
        taken[f"{name}_starts"], characters = _take_runs(columns[f"{name}_starts"], rows)
        taken[f"{name}_text"] = columns[f"{name}_text"][characters]
    return taken


def _take_runs(starts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The new starts of the runs `rows`, and the old positions of their items."""
    lengths = starts[rows + 1] - starts[rows]
    new_starts = starts_of(lengths)
    return new_starts, np.arange(new_starts[-1]) + np.repeat(starts[rows] - new_starts[:-1], lengths)
