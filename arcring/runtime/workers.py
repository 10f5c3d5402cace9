"""Independent calls in processes of their own, one thread each.

A forked process cannot use autograd once its parent has trained on a GPU, and `multiprocessing` would start a new one
by running the user's script again. So the workers run this module.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

from arcring.errors import ArcringError
from arcring.runtime.stopping import SIGNALS, die_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

SECONDS_BETWEEN_CHECKS = 0.1


def map_in_workers(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int, check_cancel: Callable[[], None]
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, as they finish. All must pickle. The workers are killed however the iteration ends."""
    with ExitStack() as stack:
        idle, waiting = [_start(stack) for _ in range(workers)], list(reversed(items))
        busy: dict[Connection, Item] = {}
        while waiting or busy:
            while idle and waiting:
                worker = idle.pop()
                busy[worker] = waiting.pop()
                with suppress(ConnectionError):  # A dead worker is reported by `_receive`.
                    worker.send((function, busy[worker]))
            check_cancel()
            ready = wait(list(busy), SECONDS_BETWEEN_CHECKS)
            for worker in [each for each in busy if each in ready]:
                idle.append(worker)
                yield busy.pop(worker), _receive(worker)


def _start(stack: ExitStack) -> Connection:
    ours, theirs = Pipe()
    path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))  # Python ignores other entries too.
    environment = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    environment |= {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")}
    # The worker inherits this mask, so a signal to the whole job does not kill it before the rank has stopped.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | environment,
        )
        stack.enter_context(ours)
        stack.enter_context(process)
        stack.callback(process.kill)
    finally:
        theirs.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return ours


def _receive(worker: Connection) -> Any:
    try:
        return worker.recv()
    except (EOFError, ConnectionError):
        raise ArcringError(
            "a worker process has died, as it does when memory runs out. "
            "Try again, or with one thread (--threads 1, or torch.set_num_threads), which needs no workers."
        ) from None


def _serve(connection: Connection) -> None:
    die_with_parent()
    with suppress(EOFError, ConnectionError):
        while True:
            function, item = connection.recv()
            connection.send(function(item))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
