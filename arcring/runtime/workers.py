"""Work ahead of a consumer, in a thread and optionally in forked processes."""

import contextlib
import multiprocessing
import pickle
import socket
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any, TypeVar

import torch

from arcring.errors import ArcringError

Item = TypeVar("Item")
Result = TypeVar("Result")

AHEAD = 2
HEADER_BYTES = 8


def map_ahead(work: Callable[[Item], Result], items: Iterator[Item], processes: int) -> Generator[tuple[Item, Result]]:
    """Each of the endless `items` with its result, in order. Close the generator to end the work."""
    queue: deque[tuple[Item, Future[Result]]] = deque()
    with ThreadPoolExecutor(1, "arcring-batches") as thread, _forked(work, items, processes) as fetch:
        for item in items:
            queue.append((item, thread.submit(fetch, item)))
            if len(queue) > AHEAD:
                oldest, result = queue.popleft()
                yield oldest, result.result()


@contextlib.contextmanager
def _forked(work: Callable[[Item], Result], items: Iterator[Item], count: int) -> Iterator[Callable[[Item], Result]]:
    """Each worker takes its share of its own copy of `items`, and waits until its result has been read.

    Workers inherit the rank's signal handlers, so they live through a preemption's signal until the rank has stopped.
    The library pools end their workers by that same signal, which is why none is used.
    """
    lines: list[socket.socket] = []
    workers = []
    try:
        for number in range(count):
            ours, theirs = socket.socketpair()
            lines.append(ours)
            with theirs:
                arguments = (work, islice(items, number, None, count), theirs, lines)
                worker = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
                worker.start()
                workers.append(worker)
        turns = cycle(lines)
        yield (lambda _: _receive(next(turns))) if count else work
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
        for line in lines:
            line.close()


def _serve(work: Callable[[Any], Any], items: Iterator[Any], line: socket.socket, others: list[socket.socket]) -> None:
    for other in others:
        other.close()  # So that sending fails once the rank is gone.
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    with contextlib.suppress(ConnectionError):
        for item in items:
            message = pickle.dumps(work(item), pickle.HIGHEST_PROTOCOL)
            line.sendall(len(message).to_bytes(HEADER_BYTES) + message)


def _receive(line: socket.socket) -> Any:
    return pickle.loads(_read(line, int.from_bytes(_read(line, HEADER_BYTES))))


def _read(line: socket.socket, size: int) -> memoryview:
    message, done = memoryview(bytearray(size)), 0
    while done < size:
        if not (count := line.recv_into(message[done:], 0, socket.MSG_WAITALL)):
            raise ArcringError("a data worker has died. Run the same command again, or with --data-workers 0.")
        done += count
    return message
