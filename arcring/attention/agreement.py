"""Check that all ranks of a ring make the same call, before they send what could hang or abort them.

Each call compares a few digests. Checking only new layouts would not do: a rank that repeats its last call cannot know
that another has moved on. The digests go from host to host, so that no rank waits for its GPU.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

COMPARED = ("layouts", "calls, or values of causal, window or scale", "heads, head sizes or dtypes")

_calls: WeakKeyDictionary[dist.ProcessGroup, Iterator[int]] = WeakKeyDictionary()


def digest(value: object) -> int:
    """Unlike `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


class Agreement:
    """One call's comparison of three values, which are told apart by their `repr`."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        *,
        layouts: object,
        options: object,
        tensors: object,
        compiled: bool = False,
    ) -> None:
        self.any_compiled = compiled
        """After `wait`, of all ranks. They may differ in this: one may have reached torch's limit on recompilations."""
        self._group, self._values = group, (layouts, options, tensors)
        self._arrive: Callable[[], np.ndarray] | None = None

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Run this rank's own checks, and then start the comparison, which tells the others if those failed."""
        try:
            yield
        except ValueError:
            self._start(failed=True)
            self._compare()  # A difference between the ranks is the likelier cause.
            raise
        self._start(failed=False)

    def wait(self) -> None:
        """Raise ValueError if the ranks differ or one has failed. Only the first call waits."""
        if failed := self._compare():
            raise ValueError(f"Rank {failed[0]} of the ring passed bad arguments, which its own error names.")

    def _start(self, failed: bool) -> None:
        if self._group is not None and self._group.size() > 1:
            share = _over_backend if "cpu:" in dist.get_backend_config(self._group) else _over_store
            self._arrive = share(
                self._group, np.array([*map(digest, self._values), self.any_compiled, failed], dtype=np.int64)
            )

    def _compare(self) -> list[int]:
        """The ranks that failed."""
        if self._arrive is None:
            return []
        by_rank, self._arrive = self._arrive(), None
        for column, name in enumerate(COMPARED):
            if others := np.flatnonzero(by_rank[:, column] != by_rank[0, column]).tolist():
                raise ValueError(
                    f"The ranks of the ring passed different {name}: rank {others[0]} differs from rank 0. All ranks "
                    "must make the same calls in the same order, with layouts of the whole batch, not of their part."
                )
        self.any_compiled = bool(by_rank[:, -2].any())
        return np.flatnonzero(by_rank[:, -1]).tolist()


def _over_backend(group: dist.ProcessGroup, ours: np.ndarray) -> Callable[[], np.ndarray]:
    by_rank = np.tile(ours, (group.size(), 1))
    work = dist.all_gather(list(map(torch.from_numpy, by_rank)), torch.from_numpy(ours), group, async_op=True)

    def arrive() -> np.ndarray:
        work.wait()
        return by_rank

    return arrive


def _over_store(group: dist.ProcessGroup, ours: np.ndarray) -> Callable[[], np.ndarray]:
    """For a group that has only NCCL."""
    store, call = group.get_group_store(), next(_calls.setdefault(group, count()))
    store.set(f"arcring/{call}/{group.rank()}", ours.tobytes().hex())

    def arrive() -> np.ndarray:
        values = store.multi_get([f"arcring/{call}/{rank}" for rank in range(group.size())])
        if call:  # Every rank has begun this call, and so has read the last one.
            store.delete_key(f"arcring/{call - 1}/{group.rank()}")
        return np.stack([np.frombuffer(bytes.fromhex(value.decode()), dtype=np.int64) for value in values])

    return arrive
