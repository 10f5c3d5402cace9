"""Half-open ranges of token positions."""

from collections.abc import Iterable, Sequence

import numpy as np

Span = tuple[int, int]  # start, stop
Holding = dict[int, list[Span]]  # The tokens that a rank holds: by sequence, ascending and non-empty spans.


def expand(spans: Sequence[Span], descending: bool = False) -> np.ndarray:
    """Every position of the spans, in their order. `descending` reverses each span."""
    starts, stops = np.array(spans, dtype=np.int64).reshape(-1, 2).T
    sizes = stops - starts
    if descending:
        return np.repeat(starts + sizes.cumsum() - 1, sizes) - np.arange(sizes.sum())
    return np.arange(sizes.sum()) + np.repeat(stops - sizes.cumsum(), sizes)


def total(spans: Iterable[Span]) -> int:
    positions = 0
    for start, stop in spans:  # Planning calls this for every sequence, and a generator is slower.
        positions += stop - start
    return positions


def first_rows(holding: Holding) -> dict[int, int]:
    """The row at which each sequence starts in a tensor of the held tokens."""
    rows, row = {}, 0
    for sequence, spans in holding.items():
        rows[sequence] = row
        row += total(spans)
    return rows


def count_before(spans: list[Span], position: int) -> int:
    """How many positions of the spans lie before this one. If it is held, that is its row."""
    return sum(min(stop, position) - start for start, stop in spans if start < position)


def intersect(spans: list[Span], others: list[Span]) -> list[Span]:
    """The positions that are in both of two ascending lists."""
    common = [(max(span[0], other[0]), min(span[1], other[1])) for span in spans for other in others]
    return [(start, stop) for start, stop in common if start < stop]
