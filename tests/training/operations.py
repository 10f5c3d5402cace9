"""Record a rank's communication, and replay all ranks' under NCCL's rules, which gloo does not enforce."""

from collections import deque
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Recorder(TorchDispatchMode):
    """An event is a collective, as a tuple, or a batch of (direction, peer, group, size), as a list."""

    def __init__(self):
        super().__init__()
        self.events, self.in_batch = [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
            ranks, name = tuple(dist.get_process_group_ranks(group)), func.__name__.split(".")[0]
            sizes = tuple((each.numel(), str(each.dtype)) for each in tree_leaves(args) if torch.is_tensor(each))
            if name not in ("send", "recv_"):
                self.events.append((ranks, group.group_name, name, () if "alltoall" in name else sizes))
            else:
                if not self.in_batch:
                    self.events.append([])
                self.events[-1].append((name, ranks[args[2]], group.group_name, sizes))
        return func(*args, **(kwargs or {}))


@contextmanager
def recording():
    recorder, post = _Recorder(), dist.batch_isend_irecv

    def post_as_one(operations):
        recorder.events.append([])
        with patch.object(recorder, "in_batch", True):
            return post(operations)

    with recorder, patch.object(dist, "batch_isend_irecv", post_as_one):
        yield recorder.events


def stuck(events_by_rank):
    """Where each rank would hang if it had one stream, on which an event ends only once its peers have reached it."""
    queues = [deque(list(each) if isinstance(each, list) else each for each in events) for events in events_by_rank]
    while any(_advance(queues, rank) for rank in range(len(queues))):
        pass
    return {rank: queue[0] for rank, queue in enumerate(queues) if queue}


def _advance(queues, rank):
    heads = [queue[0] if queue else None for queue in queues]
    event = heads[rank]
    if event == []:
        queues[rank].popleft()
        return True
    if isinstance(event, tuple) and all(heads[member] == event for member in event[0]):
        for member in event[0]:
            queues[member].popleft()
        return True
    for direction, peer, *what in event if isinstance(event, list) else ():
        if direction == "send" and isinstance(heads[peer], list) and ("recv_", rank, *what) in heads[peer]:
            heads[peer].remove(("recv_", rank, *what))
            event.remove((direction, peer, *what))
            return True
    return False
