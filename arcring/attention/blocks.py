"""A mask as a list of blocks. What no block covers, such as padding and keys outside the window, is never computed."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from arcring.attention.rows import Holding, Span, count_before, first_rows, intersect, total

Window = tuple[int | None, int | None]  # How many keys before and after its own position a query sees. None is all.


class MaskBlock(NamedTuple):
    """A rectangle of the mask. Each query sees all of its keys or, if causal, the nth query sees the first n.

    A mirrored block is causal once its queries and keys are reversed. It is the trailing edge of a window, which can
    thus run on any kernel that has a causal mask.
    """

    queries: Span
    keys: Span
    causal: bool
    mirrored: bool = False

    @property
    def height(self) -> int:
        return self.queries[1] - self.queries[0]

    @property
    def width(self) -> int:
        return self.keys[1] - self.keys[0]

    @property
    def kind(self) -> tuple[bool, bool]:
        return self.causal, self.mirrored

    @property
    def work(self) -> int:
        """The number of query-key pairs."""
        return self.height * self.width - self.causal * self.width * (self.width - 1) // 2

    def part(self, queries: Span, keys: Span, causal: bool) -> "MaskBlock":
        """A block within this one. The spans count from its start or, if it is mirrored, from its end."""
        (top, bottom), (left, right) = self.queries, self.keys
        if self.mirrored:
            return MaskBlock(
                (bottom - queries[1], bottom - queries[0]), (right - keys[1], right - keys[0]), causal, causal
            )
        return MaskBlock((top + queries[0], top + queries[1]), (left + keys[0], left + keys[1]), causal)


class Band(NamedTuple):
    """The mask of one sequence: query i sees the keys from i + low to i + high. None is no limit."""

    low: int | None
    high: int | None

    @classmethod
    def of(cls, queries: int, keys: int, window: Window) -> "Band":
        """For sequences that are aligned at their ends. A side of the window that hides nothing is dropped."""
        left, right = window
        return cls(
            None if left is None or left >= keys - 1 else keys - queries - left,
            None if right is None or right >= max(1, queries - 1) else keys - queries + right,
        )


def visible_keys(queries: Holding, keys: Holding, bands: list[Band]) -> Holding:
    """The keys that some query sees."""
    visible = {}
    for sequence, spans in keys.items():
        if sequence not in queries:
            continue
        low, high = bands[sequence]
        reach: list[Span] = []
        for start, stop in queries[sequence]:
            start, stop = 0 if low is None else start + low, spans[-1][1] if high is None else stop + high
            if reach and start <= reach[-1][1]:
                start = min(start, reach.pop()[0])
            reach.append((start, stop))
        if seen := intersect(spans, reach):
            visible[sequence] = seen
    return visible


def find_blocks(queries: Holding, keys: Holding, bands: list[Band]) -> list[MaskBlock]:
    """The blocks between two tensors of held tokens. None is empty, and causal ones are square.

    Each query is in at most one block of each kind.
    """
    query_rows, key_rows = first_rows(queries), first_rows(keys)
    blocks = []
    for sequence, key_spans in keys.items():
        if sequence not in queries:
            continue
        query_spans, top, left, band = queries[sequence], query_rows[sequence], key_rows[sequence], bands[sequence]
        if band.low is None and (band.high is None or (band.high == 0 and query_spans == key_spans)):
            blocks.append(MaskBlock((top, top + total(query_spans)), (left, left + total(key_spans)), band.high == 0))
        else:
            blocks += _band_blocks(query_spans, key_spans, band, top, left)
    return blocks


def _band_blocks(query_spans: list[Span], key_spans: list[Span], band: Band, top: int, left: int) -> list[MaskBlock]:
    """Each strip of queries sees up to three blocks, side by side: a mirrored one, a full one and a causal one."""
    full: list[MaskBlock] = []
    triangles = []
    for height, first, shared, last in _strips(query_spans, key_spans, band):
        rows, keys = (top, top + height), (left + shared[0], left + shared[1])
        if first < shared[0]:
            triangles.append(MaskBlock(rows, (left + first, keys[0]), True, True))
        if full and full[-1].keys == keys and full[-1].queries[1] == top:
            full[-1] = MaskBlock((full[-1].queries[0], rows[1]), keys, False)
        elif keys[0] < keys[1]:
            full.append(MaskBlock(rows, keys, False))
        if shared[1] < last:
            triangles.append(MaskBlock(rows, (keys[1], left + last), True))
        top += height
    return full + triangles


def _strips(query_spans: list[Span], key_spans: list[Span], band: Band) -> Iterator[tuple[int, int, Span, int]]:
    """Cut the queries wherever an edge of the band enters or leaves the held keys, and so that triangles never overlap.

    Gives each strip's height and, in rows of the held keys: where its keys start, those between its triangles, and
    where its keys stop.
    """
    low, high = band
    cuts = {edge - side for span in key_spans for edge in span for side in band if side is not None}
    for span in query_spans:
        for start, stop in pairwise([span[0], *sorted(cut for cut in cuts if span[0] < cut < span[1]), span[1]]):
            first = 0 if low is None else count_before(key_spans, start + low)
            last = total(key_spans) if high is None else count_before(key_spans, start + high)
            # An edge that runs through held keys moves on by one key with each query, which makes a triangle.
            leading = high is not None and count_before(key_spans, start + high + 1) > last
            trailing = low is not None and count_before(key_spans, start + low + 1) > first
            most = max(1, last - first) if leading and trailing else stop - start
            for row in range(start, stop, most):
                height = min(most, stop - row)
                moved = first + trailing * height, last + leading * height
                yield height, first, (min(moved[0], last), last), moved[1]  # A window of one key has one triangle.
                first, last = moved
