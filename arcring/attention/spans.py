"""Half-open ranges of token positions."""

from collections.abc import Iterable, Sequence

import numpy as np

Span = tuple[int, int]  # start, stop
Holding = dict[int, list[Span]]  # The tokens that a rank holds: by sequence, ascending and non-empty spans.


def expand(spans: Sequence[Span]) -> np.ndarray:
    """Every position of the spans, in their order."""
    starts, stops = np.array(spans, dtype=np.int64).reshape(-1, 2).T
    sizes = stops - starts
    return np.arange(sizes.sum()) + np.repeat(stops - sizes.cumsum(), sizes)


def total(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def first_rows(holding: Holding) -> dict[int, int]:
    """The row at which each sequence starts in a tensor of the held tokens."""
    rows, row = {}, 0
    for sequence, spans in holding.items():
        rows[sequence] = row
        row += total(spans)
    return rows


def before(spans: list[Span], position: int) -> list[Span]:
    """The parts of the spans that lie before a position."""
    return [(start, min(stop, position)) for start, stop in spans if start < position]
