"""What every program that runs on ranks does first and last. It imports no torch before signals are caught."""

import os
import sys
import time
from collections.abc import Callable

from arcring.errors import ArcringError
from arcring.runtime.stopping import StopWatch, die_with_launcher


def is_main_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def run_program(body: Callable[[StopWatch], None]) -> None:
    """Run `body` with signals turned into a wish to stop, and report an ArcringError once for the whole job."""
    watch = StopWatch()
    watch.catch_signals()
    die_with_launcher()
    try:
        body(watch)
    except ArcringError as error:
        if not is_main_process():
            # torchrun ends all ranks when one exits. Rank 0 has the same error and needs a moment to say it.
            time.sleep(1)
        if is_main_process() or not error.shared:
            print(f"arcring: error: {error}", file=sys.stderr, flush=True)
        sys.exit(error.exit_status)
