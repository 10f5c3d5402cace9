"""Starting the ranks of a benchmark, and ending them."""

import signal

from arcring.runtime.stopping import SIGNALS


def restore_signals() -> None:
    """A measurement has nothing to save, so a signal ends it at once."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
