"""What the user sees while a job runs: timestamped lines, and a bar on a terminal."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from tqdm import tqdm

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 5.0

_screen = threading.RLock()
_bars: list[tqdm] = []


class _ForgivingStream:
    """Standard output or error, for which a reader that has gone is no error."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(getattr(sys, self._name), attribute)

    def write(self, text: str) -> None:
        stream = getattr(sys, self._name)
        if stream is None:
            return
        encoding = getattr(stream, "encoding", None) or "utf-8"
        try:
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
        except BrokenPipeError:
            # Python flushes once more at exit, and would turn that failure into exit status 120.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), stream.fileno())
        except (OSError, ValueError):
            pass

    def flush(self) -> None:
        """Every write has been flushed."""


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_problem = record.levelno >= logging.WARNING
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        level = f"{record.levelname.lower()}: " if is_problem else ""
        with _screen:
            for bar in _bars:
                bar.clear()
            _ForgivingStream("stderr" if is_problem else "stdout").write(f"{stamp} {level}{self.format(record)}\n")
            for bar in _bars:
                bar.refresh()


def configure_logging(is_main: bool) -> None:
    """Show the package's messages on the main rank, and none on the others."""
    package = logging.getLogger("arcring")
    others = [handler for handler in package.handlers if not isinstance(handler, _ConsoleHandler)]
    package.handlers = [*others, _ConsoleHandler()]
    package.setLevel(logging.INFO if is_main else logging.CRITICAL + 1)
    package.propagate = False


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Log how long a phase of the start took."""
    start = time.monotonic()
    yield
    logger.info("%s: %.1f s", name, time.monotonic() - start)


def _describe(figures: dict[str, Any]) -> str:
    return "  ".join(f"{name} {_short(value)}" for name, value in figures.items() if value is not None)


def _short(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def _has_terminal() -> bool:
    return sys.stdout is not None and not sys.stdout.closed and sys.stdout.isatty()


class Progress:
    """How far a long job is: a bar on a terminal, a line every few seconds elsewhere, nothing on other ranks."""

    def __init__(self, total: int, initial: int = 0, description: str = "", unit: str = "step") -> None:
        self._total, self._initial, self._description, self._unit = total, initial, description, unit
        self._bar: tqdm | None = None
        self._origin = (time.monotonic(), initial)
        self._shown_at: float | None = None
        self._unshown: str | None = None
        self._finished = False

    def __enter__(self) -> Self:
        if logger.isEnabledFor(logging.INFO) and _has_terminal():
            with _screen:
                self._bar = tqdm(
                    total=self._total,
                    initial=self._initial,
                    desc=self._description,
                    unit=self._unit,
                    file=_ForgivingStream("stdout"),
                    dynamic_ncols=True,
                    miniters=0,
                    leave=not _bars,
                )
                _bars.append(self._bar)
        return self

    def __exit__(self, *exception: object) -> None:
        self._show()
        if self._bar is not None:
            with _screen:
                # tqdm compares bars by their place on the screen, so list.remove could take another.
                _bars[:] = [bar for bar in _bars if bar is not self._bar]
                self._bar.close()

    def update(self, done: int, **figures: Any) -> None:
        """Say that `done` units are finished in all, counting those before `initial`."""
        if self._bar is not None:
            with _screen:
                if figures:
                    self._bar.set_postfix_str(_describe(figures), refresh=False)
                self._bar.update(done - self._bar.n)
            return
        if self._finished:
            return
        now, self._finished = time.monotonic(), 0 < self._total <= done
        count = f"{self._description} {self._unit} {done}/{self._total}".strip()
        self._unshown = "  ".join(filter(None, [count, _describe(figures), self._time_left(now, done)]))
        if self._shown_at is None:
            self._origin = (now, done)  # The first unit pays for warming up, and says little about the rest.
        if self._shown_at is None or self._finished or now - self._shown_at >= SECONDS_BETWEEN_LINES:
            self._show()

    def report(self, done: int, total: int) -> None:
        """As `update`, for work whose size is known only once it has begun."""
        self._total = total
        if self._bar is not None:
            self._bar.total = total
        self.update(done)

    def _time_left(self, now: float, done: int) -> str:
        since, done_then = self._origin
        if not done_then < done < self._total:
            return ""
        return f"{tqdm.format_interval((now - since) / (done - done_then) * (self._total - done))} left"

    def _show(self) -> None:
        if self._unshown is not None:
            logger.info("%s", self._unshown)
            self._shown_at, self._unshown = time.monotonic(), None
