"""Self-attention with a relative position bias, such as T5's, which is constant from the distance `reach` on.

Only the band of nearer keys has dense scores, a strip of queries at a time. The keys on either side of it run on the
ordinary kernels, since a constant changes nothing but a block's log-sum-exp.

These calls find the bias, (heads, 2 * reach + 1), at the start of `kept`, and give its gradient after dq, dk and dv.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from arcring.attention.blocks import Band, MaskBlock, Window, find_blocks
from arcring.attention.calls import Call, cpu_calls, varlen_calls
from arcring.attention.kernels import accumulation_dtype
from arcring.attention.padded import LOG2_E
from arcring.attention.rows import Holding, Rows, Span, count_before, first_rows, intersect, upload

STRIP_HEIGHT = 128
BATCHED_TILES = 64  # The most tiles in one call on a GPU, which bounds its scores. The CPU takes one at a time.
DENSE_REACHES = 8  # On the CPU, the band covers a whole sequence of up to this many reaches, which is faster.
HIDDEN = -1e30  # The score of a hidden key. It is finite, so that a query that sees none of a tile can be merged.


class Tile(NamedTuple):
    """Consecutive queries and consecutive keys of one sequence, as rows of their tensors."""

    queries: Span
    keys: Span
    distance: int  # From the last query to the first key.


class BandCall:
    """Tiles that share no query, padded to one shape. Only the keys at distances within `seen` count.

    The queries are taken in reverse. The distance then grows by one with each row and with each column, so the bias
    of all tiles is a view of one vector for each head.
    """

    def __init__(self, tiles: Sequence[Tile], seen: Span, reach: int, device: torch.device, *, merges: bool) -> None:
        self.blocks, self.merges = [MaskBlock(tile.queries, tile.keys, False) for tile in tiles], merges
        self.queries = Rows([tile.queries for tile in tiles], device, descending=True)
        self.keys = Rows([tile.keys for tile in tiles], device)
        least = min(tile.distance for tile in tiles)
        lefts = np.array([tile.distance - least for tile in tiles])
        heights, widths = np.array([(block.height, block.width) for block in self.blocks]).T
        self.height, self.width = int(heights.max()), int((lefts + widths).max())
        tops, lefts = np.arange(len(tiles)) * self.height, np.arange(len(tiles)) * self.width + lefts
        self._rows = Rows(list(zip(tops.tolist(), (tops + heights).tolist(), strict=True)), device)
        self._columns = Rows(list(zip(lefts.tolist(), (lefts + widths).tolist(), strict=True)), device)
        distances = least + np.arange(self.height + self.width - 1)
        self._entries = upload(distances.clip(-reach, reach) + reach, device)
        self._hidden = upload((distances < seen[0]) | (distances >= seen[1]), device)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float, kept: list[Tensor] | None) -> tuple[Tensor, ...]:
        assert kept
        scores = self._scores(self._pad_queries(q) * scale, self._pad_keys(k), kept[0])
        weights = scores.softmax(3)
        lse = scores.amax(3) - weights.amax(3).log_()
        return _unpad(weights @ self._pad_keys(v), self._rows).to(q.dtype), _unpad(lse, self._rows)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        kept: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        dout, q, out = map(self._pad_queries, (dout, q, out))
        k, v, lse = self._pad_keys(k), self._pad_keys(v), self._pad_queries(lse[..., None], torch.inf)
        q = q * scale  # With any other factor than in forward, TF32 would round the scores differently.
        scores = self._scores(q, k, kept[0])
        weights = torch.add(lse * -LOG2_E, scores, alpha=LOG2_E, out=scores).exp2_()
        dscores = (dout @ v.mT).sub_((dout * out).sum(3, keepdim=True)).mul_(weights)
        # Padded rows that are read one element shorter each move on by one, which turns a distance into a column.
        skewed = pad(dscores.sum(0) if len(dscores) > 1 else dscores[0], (0, self.height)).flatten(1)
        by_distance = skewed[:, : -self.height].unflatten(1, (self.height, -1)).sum(1)
        return (
            _unpad((dscores @ k).mul_(scale), self._rows),
            _unpad(dscores.mT @ q, self._columns),
            _unpad(weights.mT @ dout, self._columns),
            torch.zeros_like(kept[0]).index_add_(1, self._entries, by_distance),
        )

    def _scores(self, q: Tensor, k: Tensor, bias: Tensor) -> Tensor:
        """(tiles, heads, height, width)"""
        by_distance = bias.index_select(1, self._entries).masked_fill_(self._hidden, HIDDEN)
        scores = (q @ k.mT).add_(by_distance.unfold(1, self.width, 1))
        if self._columns.count < len(k) * self.width:
            scores += self._pad(k.new_zeros(self._columns.count, 1, 1), self._columns, self.width, HIDDEN).mT
        return scores

    def _pad_queries(self, x: Tensor, filler: float = 0) -> Tensor:
        return self._pad(self.queries.take(x), self._rows, self.height, filler)

    def _pad_keys(self, x: Tensor) -> Tensor:
        return self._pad(self.keys.take(x), self._columns, self.width, 0)

    def _pad(self, x: Tensor, places: Rows, size: int, filler: float) -> Tensor:
        """From (tokens, heads, head_dim) to (tiles, heads, size, head_dim)."""
        x = x.to(accumulation_dtype(x.dtype))
        if places.count < (padded_count := len(self.blocks) * size):
            places.put(padded := x.new_full((padded_count, *x.shape[1:]), filler), x)
            x = padded
        return x.unflatten(0, (-1, size)).transpose(1, 2)


def _unpad(x: Tensor, places: Rows) -> Tensor:
    return places.take(x.transpose(1, 2).flatten(0, 1))


class FarCall:
    """An ordinary call, all of whose scores get one `entry` of the bias. It keeps its log-sum-exp at `place`."""

    merges = True  # The band comes first, and has every query.

    def __init__(self, call: Call, entry: int, place: int) -> None:
        self.call, self.entry, self.place = call, entry, place
        self.queries, self.keys, self.blocks = call.queries, call.keys, call.blocks

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float, kept: list[Tensor] | None) -> tuple[Tensor, ...]:
        out, lse = self.call.forward(q, k, v, scale, None)
        assert kept and lse is not None
        kept.append(lse)
        return out, lse + kept[0][:, self.entry]

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        kept: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        lse = lse - kept[0][:, self.entry]
        dq, dk, dv = self.call.backward(dout, q, k, v, out, lse, scale, ())
        # The constant's gradient is the sum of P * (dout v' - delta), and P' dout is dv.
        share = (kept[self.place] - self.queries.take(lse)).exp_()
        delta = (self.queries.take(dout).to(lse.dtype) * self.queries.take(out)).sum(2)
        dbias = torch.zeros_like(kept[0])
        dbias[:, self.entry] = (dv.to(lse.dtype) * self.keys.take(v)).sum((0, 2)) - (share * delta).sum(0)
        return dq, dk, dv, dbias


BiasCall = BandCall | FarCall


class BiasPlan(NamedTuple):
    """The positions of a rank's tokens, which a bias needs and a plan's blocks do not tell."""

    reach: int
    window: Window
    lengths: Sequence[int]
    queries: Holding
    keys: list[Holding]  # For each stage.

    def calls(self, query_count: int, device: torch.device, *, varlen: bool) -> list[list[BiasCall]]:
        """For each stage, the band's calls and then those on either side of it."""
        # The distance at which each sequence's band ends.
        ends = [n if not varlen and n <= DENSE_REACHES * self.reach else self.reach for n in self.lengths]
        longest = max(self.lengths, default=0)
        left, right = (longest if side is None else side for side in self.window)
        no_keys = Band(longest, None)
        seen = [(max(-left, 1 - end), min(right + 1, end)) for end in ends]
        calls = [self._band_calls(keys, seen, device, varlen, stage > 0) for stage, keys in enumerate(self.keys)]
        sides = {  # By entry of the bias.
            0: [Band(-left, -end) if end <= left else no_keys for end in ends],
            -1: [Band(end, right) if end <= right else no_keys for end in ends],
        }
        pack, places = varlen_calls if varlen else cpu_calls, count(1)
        far = {
            entry: pack([find_blocks(self.queries, keys, bands) for keys in self.keys], query_count, device)
            for entry, bands in sides.items()
        }
        for stage, stage_calls in enumerate(calls):
            stage_calls += [FarCall(call, entry, next(places)) for entry in far for call in far[entry][stage]]
        return calls

    def _band_calls(
        self, keys: Holding, seen: list[Span], device: torch.device, varlen: bool, received: bool
    ) -> list[BiasCall]:
        """A strip has a tile for each span of keys that it sees. The nth tiles of all strips share no query."""
        query_rows, key_rows = first_rows(self.queries), first_rows(keys)
        groups = defaultdict(list)
        for sequence, key_spans in keys.items():
            top, (low, high) = query_rows.get(sequence, 0), seen[sequence]
            for start, stop in _strips(self.queries.get(sequence, [])):
                rows = top, (top := top + stop - start)
                for nth, (first, last) in enumerate(intersect(key_spans, [(start + low, stop - 1 + high)])):
                    row = key_rows[sequence] + count_before(key_spans, first)
                    groups[nth, seen[sequence]].append(Tile(rows, (row, row + last - first), first - stop + 1))
        most = BATCHED_TILES if varlen else 1
        return [
            BandCall(tiles[start : start + most], distances, self.reach, device, merges=received or nth > 0)
            for (nth, distances), tiles in sorted(groups.items())
            for start in range(0, len(tiles), most)
        ]


def _strips(spans: list[Span]) -> list[Span]:
    return [(top, min(top + STRIP_HEIGHT, stop)) for start, stop in spans for top in range(start, stop, STRIP_HEIGHT)]
