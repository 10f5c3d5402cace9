"""What every program that runs on ranks does first and last. It imports no torch before signals are caught."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from arcring.errors import ArcringError, UserError, describe_os_error
from arcring.runtime.stopping import StopSignal, die_with_launcher

SECONDS_FOR_MAIN_TO_REPORT = 4.0


def is_main_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def _leads_node() -> bool:
    """A node's ranks all meet the same mistake of the user's, so one speaks for them."""
    return int(os.environ.get("LOCAL_RANK", 0)) == 0


def run_program(body: Callable[[StopSignal], None]) -> None:
    """Run `body` with signals turned into a wish to stop, and report a known failure in one message for the job."""
    stop_signal = StopSignal()
    stop_signal.catch_signals()
    die_with_launcher()
    try:
        body(stop_signal)
    except SystemExit as exit_:  # The flag parser has spoken, on rank 0.
        if not exit_.code:
            raise
        _main_reports(stop_signal)
        _exit(UserError.exit_status)
    except Exception as error:
        known = explain(error)
        if known is None:
            traceback.print_exc()
        elif not _main_reports(stop_signal) and (_leads_node() or not isinstance(known, UserError)):
            print(f"arcring: error: {known}", file=sys.stderr)
        _exit(known.exit_status if known else 1)


def explain(error: BaseException) -> ArcringError | None:
    """The error as a message for the user, unless it is a fault of the program."""
    if isinstance(error, ArcringError):
        return error
    if isinstance(error, OSError):
        return describe_os_error(error)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if kinds & {"OutOfMemoryError", "MemoryError"} or "DefaultCPUAllocator" in str(error):
        return ArcringError(
            f"out of memory ({error}). Set --token-budget or --recompute, or use more ranks or a smaller model."
        )
    if "DistError" in kinds or (isinstance(error, RuntimeError) and "gloo/transport" in str(error)):
        detail = str(error).strip().partition("\n")[0]
        return ArcringError(
            f"another rank has died, or has not answered within --timeout ({detail}). "
            "Run the same command again to resume."
        )
    return None


def _main_reports(stop_signal: StopSignal) -> bool:
    """On another rank, give rank 0 time to report the same error. Once it has, torchrun signals the rest."""
    deadline = time.monotonic() + SECONDS_FOR_MAIN_TO_REPORT
    while not is_main_process() and time.monotonic() < deadline:
        if stop_signal.signalled:
            return True
        time.sleep(0.05)
    return False


def _exit(status: int) -> NoReturn:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        sys.exit(status)
    # A normal exit would join threads and groups that may be waiting for a rank that is gone.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
