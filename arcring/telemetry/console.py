"""What the user sees while a job runs: timestamped lines, and a bar on a terminal."""

import contextlib
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self, TextIO

from tqdm import tqdm

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 5.0
LONGEST_SILENCE_S = 8.0

_activities: list[tuple[Callable[[], str], float]] = []
"""What is under way, outermost first: a function that describes it, and the time at which it began."""


class _Bar(tqdm):
    _lock = threading.RLock()  # The default is a multiprocessing lock, which a killed job leaks.


def _print(line: str, stream: TextIO) -> None:
    """A closed terminal or pipe must not end the job, so errors are ignored."""
    with contextlib.suppress(OSError, ValueError):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        try:
            print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
        except BrokenPipeError:  # Python flushes once more at exit, and would turn that failure into exit status 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _ConsoleHandler(logging.Handler):
    shown_at = 0.0
    """When the user last saw a line or a bar move."""

    def __init__(self) -> None:
        super().__init__()
        _ConsoleHandler.shown_at, self._ended = time.monotonic(), threading.Event()
        self._timer = threading.Thread(target=self._break_silences, name="arcring-console", daemon=True)
        self._timer.start()

    def close(self) -> None:
        self._ended.set()
        self._timer.join()

    def emit(self, record: logging.LogRecord) -> None:
        is_problem = record.levelno >= logging.WARNING
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        level = f"{record.levelname.lower()}: " if is_problem else ""
        _ConsoleHandler.shown_at = time.monotonic()
        with _Bar.external_write_mode():
            _print(f"{stamp} {level}{self.format(record)}", sys.stderr if is_problem else sys.stdout)

    def _break_silences(self) -> None:
        """For as long as this handler is in use, say what is under way whenever nothing has been shown for a while."""
        while not self._ended.wait(LONGEST_SILENCE_S / 8) and self in logging.getLogger("arcring").handlers:
            if time.monotonic() - self.shown_at >= LONGEST_SILENCE_S:
                described = [f": {name()} ({time.monotonic() - began:.0f} s)" for name, began in _activities[-1:]]
                logger.info("still working%s", "".join(described))


def configure_logging(is_main: bool) -> logging.Handler:
    """Show the package's messages on the main rank, and none on the others."""
    package, handler = logging.getLogger("arcring"), _ConsoleHandler()
    package.handlers = [*(other for other in package.handlers if not isinstance(other, _ConsoleHandler)), handler]
    package.setLevel(logging.INFO if is_main else logging.CRITICAL + 1)
    package.propagate = False
    return handler


@contextlib.contextmanager
def activity(name: str | Callable[[], str]) -> Iterator[None]:
    """Name the work inside this block, for the line that is printed after a long silence."""
    _activities.append(entry := (name if callable(name) else lambda: name, time.monotonic()))
    try:
        yield
    finally:
        _activities.remove(entry)


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """An activity that logs how long it took."""
    start = time.monotonic()
    with activity(name):
        yield
    logger.info("%s: %.1f s", name, time.monotonic() - start)


def describe_duration(seconds: float) -> str:
    for unit, length in (("days", 24 * 3600), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.{int(seconds < 10 * length)}f} {unit}"
    return f"{seconds:.0f} seconds"


def _short(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


class Progress:
    """Progress of a long job: a bar on a terminal, a line every few seconds elsewhere, nothing on other ranks."""

    def __init__(self, total: int, initial: int = 0, description: str = "", unit: str = "step") -> None:
        self._total, self._done, self._description, self._unit = total, initial, description, unit
        self._bar: tqdm | None = None
        self._origin: tuple[float, int] | None = None
        self._line, self._shown_line, self._shown_at = "", "", -math.inf
        self._activity = activity(lambda: f"{self._count()} done")

    def __enter__(self) -> Self:
        self._activity.__enter__()
        if logger.isEnabledFor(logging.INFO) and sys.stdout and not sys.stdout.closed and sys.stdout.isatty():
            self._bar = _Bar(
                total=self._total,
                initial=self._done,
                desc=self._description,
                bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]",
                file=sys.stdout,
                dynamic_ncols=True,
                miniters=0,
                leave=None,  # Only the outermost bar stays.
            )
        return self

    def __exit__(self, *exception: object) -> None:
        self._activity.__exit__(None, None, None)
        self._show()
        if self._bar is not None:
            self._bar.close()

    def update(self, done: int, seconds_left: float | None = None, **metrics: Any) -> None:
        """Set the number of finished units, counting the `initial` ones. By default their pace gives the time left."""
        now, self._done = time.monotonic(), done
        self._origin = self._origin or (now, done)  # The first unit includes warm-up, so the estimate leaves it out.
        shown = [f"{name} {_short(value)}" for name, value in metrics.items() if value is not None]
        left = self._time_left(now - self._origin[0], done - self._origin[1], seconds_left)
        if self._bar is not None:
            self._bar.set_postfix_str("  ".join(left + shown), refresh=False)
            self._bar.update(done - self._bar.n)
            _ConsoleHandler.shown_at = now
        else:
            self._line = "  ".join([self._count(), *shown, *left])
            if 0 < self._total <= done or now - self._shown_at >= SECONDS_BETWEEN_LINES:
                self._show()

    def report(self, done: int, total: int) -> None:
        """Like `update`, for work whose size is known only once it has begun."""
        self._total = total
        if self._bar is not None:
            self._bar.total = total
        self.update(done)

    def _count(self) -> str:
        return f"{self._description} {self._unit} {self._done}{f'/{self._total}' if self._total else ''}".strip()

    def _time_left(self, seconds: float, units: int, known: float | None) -> list[str]:
        if units <= 0 or self._done >= self._total:
            return []
        left = seconds / units * (self._total - self._done) if known is None else known
        return [f"{tqdm.format_interval(left) if left < 48 * 3600 else describe_duration(left)} left"]

    def _show(self) -> None:
        if self._line != self._shown_line:
            logger.info("%s", self._line)
            self._shown_line, self._shown_at = self._line, time.monotonic()
