"""Preparing batches ahead of the device, in DataLoader workers or else in a thread."""

import gc
import itertools
import os
import pickle
import signal
import sys
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from multiprocessing.resource_sharer import DupFd
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from arcring.data.batches import MicroBatch
from arcring.errors import ArcringError
from arcring.runtime.stopping import SIGNALS, die_with_parent
from arcring.runtime.world import World, cores_per_rank

Item = TypeVar("Item")
Result = TypeVar("Result")

AHEAD = 2
"""Batches that each worker keeps ready."""
MOST_WORKERS = 8


def default_workers(world: World) -> int:
    """On a GPU, the rank's spare cores. A CPU has none to spare."""
    return 0 if world.device.type == "cpu" else min(cores_per_rank(world.node_size) - 1, MOST_WORKERS)


def prefetch(prepare: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
    """`map(prepare, items)`, computed a little ahead in a thread. Close the generator to end the work."""
    pending: deque[Future[Result]] = deque()
    thread = ThreadPoolExecutor(1, "arcring-batches")
    try:
        for item in items:
            pending.append(thread.submit(prepare, item))
            if len(pending) > AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        thread.shutdown(cancel_futures=True)


@contextmanager
def load_batches(
    prepare: Callable[[Item], MicroBatch], items: Iterable[Item], workers: int, device: torch.device
) -> Iterator[Iterator[tuple[Item, MicroBatch]]]:
    """Each item with its micro-batch, in order."""
    if not workers:
        with closing(prefetch(lambda item: (item, prepare(item)), items)) as batches:
            yield batches
        return
    on_child_exit = signal.getsignal(signal.SIGCHLD)
    try:
        with closing(_from_workers(prepare, items, workers, device)) as batches:
            yield batches
    except RuntimeError as error:  # DataLoader raises this from a signal handler, so it can come from anywhere.
        if str(error).startswith("DataLoader worker (pid"):
            raise ArcringError(
                "a data worker has died. Run the same command again, or with --data-workers 0."
            ) from None
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGCHLD, on_child_exit)


def _from_workers(
    prepare: Callable[[Item], MicroBatch], items: Iterable[Item], workers: int, device: torch.device
) -> Generator[tuple[Item, MicroBatch]]:
    # Workers inherit blocked signals, so one that goes to the whole process group leaves them until the rank has saved.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    # A forked process frees the locals of the other threads, and may collect garbage. Either can hold an old process
    # group, whose destructor would crash or hang there. So every object is kept alive during the fork.
    kept = _held_objects()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # More workers than cores, as asked.
            loader = DataLoader(
                _Batches(prepare),
                batch_size=None,
                sampler=items,
                num_workers=workers,
                collate_fn=lambda result: result,
                pin_memory=device.type == "cuda",
                worker_init_fn=_start_worker,
                multiprocessing_context="fork",
                generator=torch.Generator(),  # It would otherwise draw a seed from the generator of dropout.
                prefetch_factor=AHEAD,
            )
            results = iter(loader)
    finally:
        del kept
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        for result in results:
            if isinstance(result, ArcringError):
                raise result
            yield result
    finally:  # Left to the collector, the workers would live as long as a traceback, and block the exit.
        results._shutdown_workers()  # type: ignore[attr-defined]


def _held_objects() -> list[object]:
    """Every object that another one refers to.

    The two functions run within one call, so no other thread runs between them. A thread that is building a tuple
    would fail while the list of all objects refers to that tuple.
    """
    return next(itertools.starmap(gc.get_referents, iter(gc.get_objects, None)))


class _Batches(Dataset, Generic[Item]):
    def __init__(self, prepare: Callable[[Item], MicroBatch]) -> None:
        self._prepare = prepare

    def __getitem__(self, item: Item) -> "_Handover | ArcringError":
        try:
            return _Handover((item, self._prepare(item)))
        except ArcringError as error:  # Raised here, it would come back with a traceback in its message.
            return error


class _Handover:
    """A worker's result in an anonymous file, which turns back into the result when the rank receives it.

    DataLoader would pass the tensors through /dev/shm, which Docker limits to 64 MB by default.
    """

    def __init__(self, result: object) -> None:
        with os.fdopen(os.memfd_create("batch"), "wb") if sys.platform == "linux" else tempfile.TemporaryFile() as file:
            _TensorPickler(file, protocol=5).dump(result)
            self._file = DupFd(file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._file,)


class _TensorPickler(pickle.Pickler):
    """Tensors go as arrays, which are read straight into their memory while other threads run."""

    def reducer_override(self, value: object) -> Any:
        return (torch.from_numpy, (value.numpy(),)) if isinstance(value, torch.Tensor) else NotImplemented


def _receive(handle: DupFd) -> object:
    with os.fdopen(handle.detach(), "rb") as file:
        file.seek(0)
        return pickle.load(file)


def _start_worker(_number: int) -> None:
    gc.freeze()  # A collection would copy the rank's pages, and could free its CUDA tensors.
    die_with_parent()  # An orphan would keep the rank's sockets open, and hide its death from the others.
