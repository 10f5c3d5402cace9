"""What passes between the ranks of a ring: tensors, and digests that show whether all are making the same call.

Every call compares digests, before it sends what could hang or abort another rank. Checking only new layouts would not
do: a rank that repeats its last call cannot know that another has moved on. The digests go from host to host, so that
no rank waits for its GPU.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], None]
Post = Callable[[dict[int, Tensor], dict[int, Tensor]], Wait]  # Start sends and receives, each by rank in the ring.

SAME_CALLS = "All ranks must make the same calls in the same order."
SAME_BATCH = (
    "Give every rank of a ring the same whole batch, with its layout, and let the layout select the rank's part. "
    "A sampler must share batches among rings, not ranks: DistributedSampler(data, num_replicas=rings, rank=ring)."
)
COMPARED = {
    "layouts": SAME_BATCH,
    "calls, or values of causal, window or scale": SAME_CALLS,
    "heads, head sizes or dtypes": SAME_CALLS,
    "tokens or labels": SAME_BATCH,
}
PATIENCE = 10.0  # Seconds to wait for a rank that has made this call on a ring of 1, and none since.


def find_group(group: dist.ProcessGroup | None, ring_size: int) -> dist.ProcessGroup | None:
    """By default the world. A ring of one may have none."""
    if ring_size == 1 and group is None:
        return None
    if not dist.is_initialized():
        raise ValueError(
            f"A ring of {ring_size} needs a process group of {ring_size} ranks. "
            "Call torch.distributed.init_process_group first, or use layouts with ring_size=1."
        )
    return dist.group.WORLD if name_of(group) is None else group


def name_of(group: dist.ProcessGroup | None) -> str | None:
    """An operator cannot take a group, so it takes its name."""
    if group is not None and not isinstance(group, dist.ProcessGroup):  # torch gives an outsider a number.
        raise ValueError("This rank is not in the group, or that is no process group. Pass the group of its ring.")
    return None if group is None else group.group_name


def named_group(name: str | None) -> dist.ProcessGroup | None:
    return None if name is None else dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def place_in(group: dist.ProcessGroup | None) -> int:
    """This rank's place in a group from `find_group`."""
    return 0 if group is None else group.rank()


def warm_up(group: dist.ProcessGroup | None, device: torch.device | str) -> None:
    """Exchange a number with every other rank. NCCL hangs if some rank is absent from a group's first exchange."""
    if not dist.is_initialized():
        return
    peers = [peer for peer in range(dist.get_world_size(group)) if peer != dist.get_rank(group)]
    sends, receives = ({peer: torch.zeros(1, device=device) for peer in peers} for _ in range(2))
    post_batch(group, sends, receives)()


def post_batch(group: dist.ProcessGroup | None, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> Wait:
    """Post sends and receives as one batch: NCCL deadlocks if two ranks each queue a send before their receive."""
    operations = [
        dist.P2POp(function, tensor, group=group, group_peer=peer)
        for function, tensors in ((dist.irecv, receives), (dist.isend, sends))
        for peer, tensor in tensors.items()
    ]
    requests = dist.batch_isend_irecv(operations) if operations else []

    def wait() -> None:
        for request in requests:
            request.wait()
        requests.clear()
        operations.clear()  # They kept the tensors alive.

    return wait


def digest(value: object) -> int:
    """Unlike `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


@dataclass
class _History:
    """What this rank has done in one group."""

    calls: int = 0
    warm: set[str] = field(default_factory=set)  # Device types.
    notes: dict[str, str] = field(default_factory=dict)  # What `_note_call_alone` has put into the store.


_histories: WeakKeyDictionary[dist.ProcessGroup, _History] = WeakKeyDictionary()


class Agreement:
    """One call's comparison of the values in `COMPARED`, which are told apart by their `repr`."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        ring_size: int,
        *,
        layouts: object,
        options: object,
        tensors: object = None,
        tokens: object = None,
        compiled: bool = False,
    ) -> None:
        self.group, self._ring_size = find_group(group, ring_size), ring_size
        self.any_compiled = compiled
        """After `wait`, of all ranks. They may differ in this: one may have reached torch's limit on recompilations."""
        self._values, self._kind = (layouts, options, tensors, tokens), (options, tensors, torch.is_grad_enabled())
        self._arrive: Callable[[], np.ndarray] | None = None

    @contextmanager
    def checking(self, device: torch.device | None = None) -> Iterator[None]:
        """Run this rank's own checks, and then start the comparison, which tells the others if those failed.

        Afterwards the group is ready to send tensors on `device`.
        """
        group = self.group
        if group is None or group.size() == self._ring_size == 1:
            yield
            return
        history = _histories.setdefault(group, _History())
        cold = device.type if device is not None and device.type not in history.warm else None
        try:
            _check_group(group, self._ring_size, cold)
            yield
        except ValueError:
            self._start(group, failed=True)
            self._compare()  # A difference between the ranks is the likelier cause.
            raise
        self._start(group, failed=False)
        if device is not None and cold:
            self.wait()
            warm_up(group, device)
            history.warm.add(cold)

    def wait(self) -> None:
        """Raise ValueError if the ranks differ or one has failed. Only the first call waits."""
        if self.group is None:
            self._note_call_alone()
        elif failed := self._compare():
            raise ValueError(f"Rank {failed[0]} of the ring passed bad arguments, which its own error names.")

    def _start(self, group: dist.ProcessGroup, failed: bool) -> None:
        share = self._over_backend if "cpu:" in dist.get_backend_config(group) else self._over_store
        self._arrive = share(group, np.array([*map(digest, self._values), self.any_compiled, failed], dtype=np.int64))
        _histories[group].calls += 1

    def _compare(self) -> list[int]:
        """The ranks that failed."""
        if self._arrive is None:
            return []
        by_rank, self._arrive = self._arrive(), None
        for column, (name, remedy) in enumerate(COMPARED.items()):
            if others := np.flatnonzero(by_rank[:, column] != by_rank[0, column]).tolist():
                raise ValueError(
                    f"The ranks of the ring passed different {name}: rank {others[0]} differs from rank 0. {remedy}"
                )
        self.any_compiled = bool(by_rank[:, -2].any())
        return np.flatnonzero(by_rank[:, -1]).tolist()

    def _over_backend(self, group: dist.ProcessGroup, ours: np.ndarray) -> Callable[[], np.ndarray]:
        by_rank, watch = np.tile(ours, (group.size(), 1)), self._watch(group)
        work = dist.all_gather(list(map(torch.from_numpy, by_rank)), torch.from_numpy(ours), group, async_op=True)

        def arrive() -> np.ndarray:
            while not work.is_completed():
                with suppress(RuntimeError):  # A second has passed, or the wait below raises the failure again.
                    work.wait(timedelta(seconds=1))
                    break
                next(watch)
            work.wait()
            return by_rank

        return arrive

    def _over_store(self, group: dist.ProcessGroup, ours: np.ndarray) -> Callable[[], np.ndarray]:
        """For a group that has only NCCL."""
        store, call, watch = group.get_group_store(), _histories[group].calls, self._watch(group)
        keys = [f"arcring/{call}/{rank}" for rank in range(group.size())]
        store.set(keys[group.rank()], ours.tobytes().hex())

        def arrive() -> np.ndarray:
            start, timeout = time.monotonic(), store.timeout.total_seconds()  # type: ignore[attr-defined]
            while not store.check(keys) and (waited := time.monotonic() - start) < timeout:
                time.sleep(min(1e-4 + waited / 4, 1))
                if waited > 1:
                    next(watch)
            values = store.multi_get(keys)
            if call:  # Every rank has begun this call, and so has read the last one.
                store.delete_key(f"arcring/{call - 1}/{group.rank()}")
            return np.stack([np.frombuffer(bytes.fromhex(value.decode()), dtype=np.int64) for value in values])

        return arrive

    def _note_call_alone(self) -> None:
        """A ring of one waits for nobody, since a rank may work alone. It leaves a note for ranks that wait for it."""
        if (world := dist.group.WORLD) is None or world.size() == 1:
            return
        history = _histories.setdefault(world, _History())
        key, note = self._note_key(world.rank()), f"{history.calls} {time.monotonic():.0f}"
        if history.notes.get(key) != note:
            history.notes[key] = note
            world.get_group_store().set(key, note)

    def _note_key(self, rank: int) -> str:
        return f"arcring/alone/{rank}/{digest(self._kind)}"

    def _watch(self, group: dist.ProcessGroup) -> Iterator[None]:
        """Each step reads the notes, and raises if a rank has made this call alone and then nothing for `PATIENCE`."""
        store, history = group.get_group_store(), _histories[group]
        first_seen: dict[tuple[int, str], float] = {}
        this_call = f"{history.calls - 1} "
        # If this rank has made the call alone too, it was meant.
        meant = history.notes.get(self._note_key(group.rank()), "").startswith(this_call)
        while True:
            for rank in () if meant else range(group.size()):
                key, now = self._note_key(rank), time.monotonic()
                note = store.get(key).decode() if store.check([key]) else ""
                if note.startswith(this_call) and now - first_seen.setdefault((rank, note), now) >= PATIENCE:
                    _hang_up(group, rank)
                    raise ValueError(
                        f"Rank {rank} passed layouts for a ring of 1, while this rank waits in a ring of "
                        f"{group.size()}. Give all ranks the same ring_size. If that rank is meant to work alone, "
                        "call torch.distributed.barrier() on all ranks when it has finished."
                    )
            yield


def _hang_up(group: dist.ProcessGroup, rank: int) -> None:
    """A receive that times out closes gloo's connections. Otherwise the comparison would keep this process alive."""
    if "cpu:" in dist.get_backend_config(group):
        with suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], rank, 1 << 20).wait(timedelta(milliseconds=1))


def _check_group(group: dist.ProcessGroup, ring_size: int, device_type: str | None) -> None:
    if group.size() != ring_size:
        raise ValueError(
            f"The layouts are for a ring of {ring_size}, but the group has {group.size()} ranks. "
            "Pass a group of that size, or change ring_size."
        )
    # gloo claims CUDA too, but its send would hand a pointer to the GPU's memory to a socket.
    if device_type and f"{device_type}:" not in (backends := dist.get_backend_config(group)).replace("cuda:gloo", ""):
        raise ValueError(
            f"The process group has the backends {backends}, which cannot send {device_type} tensors. "
            'Make it with "cpu:gloo,cuda:nccl".'
        )
