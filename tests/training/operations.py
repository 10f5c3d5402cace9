"""Record a rank's communication, and replay all ranks' under NCCL's rules, which gloo does not enforce.

An event is a collective, as a tuple (ranks, group, name, sizes), or a batch of sends and receives, as a list of
(direction, peer, group, sizes).
"""

from collections import deque
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Splits(NamedTuple):
    """The sizes of an all-to-all: how many elements go to each rank of the group, and come from each."""

    dtype: str
    sent: tuple[int, ...]
    received: tuple[int, ...]


class Recorder:
    def __init__(self, new_groups=False):
        """With `new_groups`, a group's first operation on a GPU also connects it, which takes all of its ranks."""
        self.events, self.in_batch = [], False
        self._new_groups, self._connected = new_groups, set()

    def record(self, func, args):
        group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
        ranks, name = tuple(dist.get_process_group_ranks(group)), func.__name__.split(".")[0]
        tensors = [each for each in tree_leaves(args) if torch.is_tensor(each)]
        assert all(each.is_contiguous() for each in tensors), f"{name} needs contiguous tensors"
        if self._new_groups and not tensors[0].is_cpu and group.group_name not in self._connected:
            self._connected.add(group.group_name)
            self.events.insert(len(self.events) - self.in_batch, (ranks, group.group_name, "connect", ()))
        sizes = tuple((each.numel(), str(each.dtype), each.device.type) for each in tensors)
        if name in ("send", "recv_"):
            if not self.in_batch:
                self.events.append([])
            self.events[-1].append((name, ranks[args[2]], group.group_name, sizes))
            return
        if name == "alltoall_base_":
            output, given, _, received, sent = args[:5]
            sizes = Splits(str(given.dtype), _split(given, sent, len(ranks)), _split(output, received, len(ranks)))
        elif name in ("gather_", "scatter_"):  # Only the root has the list.
            sizes = sizes[-1 if name == "gather_" else 0], args[3]
        elif name == "broadcast_":
            sizes = sizes, args[2]
        self.events.append((ranks, group.group_name, name, sizes))

    @contextmanager
    def batch(self):
        self.events.append([])
        with patch.object(self, "in_batch", True):
            yield


def _split(tensor, rows, ranks):
    rows = rows or [len(tensor) // ranks] * ranks
    assert sum(rows) == len(tensor), "the split sizes of an all-to-all must add up to its tensor's length"
    return tuple(count * tensor.shape[1:].numel() for count in rows)


@contextmanager
def recording():
    """The list of this thread's events."""
    recorder, post = Recorder(), dist.batch_isend_irecv

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "c10d":
                recorder.record(func, args)
            return func(*args, **(kwargs or {}))

    def post_as_one(operations):
        with recorder.batch():
            return post(operations)

    with Mode(), patch.object(dist, "batch_isend_irecv", post_as_one):
        yield recorder.events


def stuck(events_by_rank):
    """Where each rank would hang if it had one stream, on which an event ends only once its peers have reached it."""
    queues = [deque(list(each) if isinstance(each, list) else each for each in events) for events in events_by_rank]
    while sum(_advance(queues, rank) for rank in range(len(queues))):
        pass
    return {rank: queue[0] for rank, queue in enumerate(queues) if queue}


def _advance(queues, rank):
    """Complete what can be completed of the rank's first event, and tell whether anything was."""

    def head(member):
        return queues[member][0] if queues[member] else None

    event = head(rank)
    if event == []:
        queues[rank].popleft()
        return True
    if isinstance(event, tuple) and _match([head(member) for member in event[0]], event):
        for member in event[0]:
            queues[member].popleft()
        return True
    for direction, peer, *what in event if isinstance(event, list) else ():
        if direction == "send" and isinstance(theirs := head(peer), list) and ("recv_", rank, *what) in theirs:
            theirs.remove(("recv_", rank, *what))
            event.remove((direction, peer, *what))
            return True
    return False


def _match(heads, event):
    if not isinstance(event[3], Splits):
        return all(head == event for head in heads)
    if not all(isinstance(head, tuple) and head[:3] == event[:3] and head[3].dtype == event[3].dtype for head in heads):
        return False
    return [head[3].sent for head in heads] == list(zip(*(head[3].received for head in heads), strict=True))
