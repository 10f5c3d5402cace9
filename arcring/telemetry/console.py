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


class _Bar(tqdm):
    _lock = threading.RLock()  # The default is a multiprocessing lock, which a killed job leaks.


class _ForgivingStream:
    """Standard output or error. Write errors, such as a closed pipe, are ignored."""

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


_STDOUT, _STDERR = _ForgivingStream("stdout"), _ForgivingStream("stderr")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_problem = record.levelno >= logging.WARNING
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        level = f"{record.levelname.lower()}: " if is_problem else ""
        with _Bar.external_write_mode(_STDOUT):
            (_STDERR if is_problem else _STDOUT).write(f"{stamp} {level}{self.format(record)}\n")


def configure_logging(is_main: bool) -> None:
    """Show the package's messages on the main rank, and none on the others."""
    package = logging.getLogger("arcring")
    others = [handler for handler in package.handlers if not isinstance(handler, _ConsoleHandler)]
    package.handlers = [*others, _ConsoleHandler()]
    package.setLevel(logging.INFO if is_main else logging.CRITICAL + 1)
    package.propagate = False


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Log how long a phase of start-up took."""
    start = time.monotonic()
    yield
    logger.info("%s: %.1f s", name, time.monotonic() - start)


def _describe(metrics: dict[str, Any]) -> str:
    return "  ".join(f"{name} {_short(value)}" for name, value in metrics.items() if value is not None)


def _short(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


class Progress:
    """Progress of a long job: a bar on a terminal, a line every few seconds elsewhere, nothing on other ranks."""

    def __init__(self, total: int, initial: int = 0, description: str = "", unit: str = "step") -> None:
        self._total, self._initial, self._description, self._unit = total, initial, description, unit
        self._bar: tqdm | None = None
        self._origin = (time.monotonic(), initial)
        self._shown_at: float | None = None
        self._unshown: str | None = None
        self._finished = False

    def __enter__(self) -> Self:
        if logger.isEnabledFor(logging.INFO) and sys.stdout and not sys.stdout.closed and sys.stdout.isatty():
            self._bar = _Bar(
                total=self._total,
                initial=self._initial,
                desc=self._description,
                unit=self._unit,
                file=_STDOUT,
                dynamic_ncols=True,
                miniters=0,
                leave=None,  # Only the outermost bar stays.
            )
        return self

    def __exit__(self, *exception: object) -> None:
        self._show()
        if self._bar is not None:
            self._bar.close()

    def update(self, done: int, **metrics: Any) -> None:
        """Set the number of finished units, counting the `initial` ones."""
        if self._bar is not None:
            if metrics:
                self._bar.set_postfix_str(_describe(metrics), refresh=False)
            self._bar.update(done - self._bar.n)
            return
        if self._finished:
            return
        now, self._finished = time.monotonic(), 0 < self._total <= done
        count = f"{self._description} {self._unit} {done}{f'/{self._total}' if self._total else ''}".strip()
        self._unshown = "  ".join(filter(None, [count, _describe(metrics), self._time_left(now, done)]))
        if self._shown_at is None:
            self._origin = (now, done)  # The first unit includes warm-up, so the estimate leaves it out.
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
