"""Abandoning long work on tensors, such as building a model or loading its weights, when the job is asked to stop."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from arcring.runtime.stopping import Reason, Stopped, StopSignal
from arcring.runtime.world import World, attempt

T = TypeVar("T")

SECONDS_BETWEEN_CHECKS = 1.0


def on_all_interruptibly(world: World, stop_signal: StopSignal | None, action: Callable[[], T]) -> T:
    """As `World.on_all`, for an action that neither communicates nor writes.

    A rank that is asked to stop abandons it between two calls of torch, and then every rank raises Stopped. A thread
    that is left behind, as by `on_all_unless_stopped`, would go on filling memory and using torch's generator.
    """
    if stop_signal is None:
        return world.on_all(action)
    checks = _StopChecks(stop_signal)
    try:
        with checks:
            result, error = attempt(action)
    except Exception:
        if not checks.reason:  # Otherwise it is Stopped, or what the action has made of that.
            raise
    if reason := world.largest(checks.reason)[0]:
        raise Stopped(Reason(reason))
    world.raise_on_all(error)
    return result


class _StopChecks(TorchFunctionMode):
    """Raises only once, so that the action can still use torch to clean up."""

    def __init__(self, stop_signal: StopSignal) -> None:
        super().__init__()
        self.reason, self._stop_signal = Reason.NONE, stop_signal
        self._due = time.monotonic() + SECONDS_BETWEEN_CHECKS

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.reason and (now := time.monotonic()) >= self._due:
            self.reason, self._due = self._stop_signal.reason(), now + SECONDS_BETWEEN_CHECKS
            if self.reason:
                raise Stopped(self.reason)
        return func(*args, **(kwargs or {}))
