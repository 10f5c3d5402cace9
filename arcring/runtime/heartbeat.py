"""Progress, stop requests and errors of ranks that each work alone for a long time."""

import time
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist

from arcring.runtime.stopping import Reason, Stopped, StopSignal
from arcring.runtime.world import World, attempt

SECONDS_BETWEEN_ROUNDS = 0.5


class _Cancelled(Exception):
    """Unwinds this rank's work once the ranks have agreed to end."""


class Heartbeat:
    """Rounds of one small asynchronous all-reduce. A rank that is working never waits for one.

    Every rank sees the same sums in the same order, so all leave after the same round and no collective is left open.
    """

    def __init__(
        self, world: World, stop_signal: StopSignal | None, report: Callable[[int], None] | None = None
    ) -> None:
        self.done = 0
        """This rank's finished units. `report` gets their sum over the ranks after each round."""
        self._world, self._stop_signal, self._report = world, stop_signal, report
        self._message = torch.zeros(0)
        self._pending: dist.Work | None = None
        self._due = 0.0
        self._ended = self._complete = False
        self._reason = Reason.NONE

    def run(self, work: Callable[[], None]) -> None:
        """Collective. Do this rank's `work`, which calls `check_cancel` often, and wait for the other ranks.

        All ranks raise `Stopped` if one is asked to stop before all have finished, and any rank's ArcringError.
        """
        error = None
        with suppress(_Cancelled):
            _, error = attempt(work)
        while not self._ended:
            if self._pending is None:
                self._post(finished=True, failed=error is not None)
            _, failure = attempt(self._collect)
            error = error or failure
        self._world.raise_on_all(error)
        if not self._complete:
            raise Stopped(self._reason)

    def check_cancel(self) -> None:
        """Start or finish a round if one is due, and leave the work if the ranks have agreed to end."""
        if self._pending is None:
            if time.monotonic() < self._due:
                return
            self._post(finished=False, failed=False)
        if self._pending is None or self._pending.is_completed():
            self._collect()
            if self._ended:
                raise _Cancelled

    def _post(self, finished: bool, failed: bool) -> None:
        request = self._stop_signal.reason() if self._stop_signal else Reason.NONE
        self._message = torch.tensor([self.done, finished, failed, *(request == reason for reason in Reason)])
        if self._world.size > 1:
            self._pending = dist.all_reduce(self._message, group=self._world.control, async_op=True)

    def _collect(self) -> None:
        if self._pending is not None:
            self._pending.wait()
            self._pending = None
        self._due = time.monotonic() + SECONDS_BETWEEN_ROUNDS
        done, finished, failed, *requests = self._message.tolist()
        self._reason = max(reason for reason, ranks in zip(Reason, requests, strict=True) if ranks)
        self._complete = finished == self._world.size
        self._ended = self._complete or bool(failed or self._reason)
        if self._report is not None:
            self._report(done)
