"""A mask as a list of blocks. What no block covers, such as padding and future keys, is never computed."""

from typing import NamedTuple

from arcring.attention.spans import Holding, Span, before, first_rows, total


class MaskBlock(NamedTuple):
    """A rectangle of the mask. Each query sees all of its keys or, if causal, the nth query sees the first n."""

    queries: Span
    keys: Span
    causal: bool

    @property
    def height(self) -> int:
        return self.queries[1] - self.queries[0]

    @property
    def width(self) -> int:
        return self.keys[1] - self.keys[0]

    @property
    def work(self) -> int:
        """The number of query-key pairs."""
        return self.height * self.width - self.causal * self.width * (self.width - 1) // 2


def find_blocks(queries: Holding, keys: Holding, causal: bool) -> list[MaskBlock]:
    """The blocks between two tensors of held tokens. None is empty, and causal ones are square."""
    query_rows, key_rows = first_rows(queries), first_rows(keys)
    blocks = []
    for sequence, key_spans in keys.items():
        if sequence not in queries:
            continue
        query_spans, top, left = queries[sequence], query_rows[sequence], key_rows[sequence]
        if not causal or query_spans == key_spans:
            blocks.append(MaskBlock((top, top + total(query_spans)), (left, left + total(key_spans)), causal))
        else:
            blocks += _causal_blocks(query_spans, key_spans, top, left)
    return blocks


def _causal_blocks(query_spans: list[Span], key_spans: list[Span], top: int, left: int) -> list[MaskBlock]:
    """Cut the queries wherever keys start or stop. Each piece sees a prefix of the keys, and perhaps a diagonal."""
    full: list[MaskBlock] = []
    diagonal = []
    edges = [edge for span in key_spans for edge in span]
    for start, end in query_spans:
        for stop in [*(edge for edge in edges if start < edge < end), end]:
            if stop == start:
                continue
            bottom = top + stop - start
            past, present = left + total(before(key_spans, start)), left + total(before(key_spans, stop))
            if full and full[-1].keys == (left, past):
                full[-1] = MaskBlock((full[-1].queries[0], bottom), (left, past), False)
            elif past > left:
                full.append(MaskBlock((top, bottom), (left, past), False))
            if present > past:
                diagonal.append(MaskBlock((top, bottom), (past, present), True))
            start, top = stop, bottom
    return full + diagonal
