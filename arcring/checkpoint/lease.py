"""The lock that keeps two jobs out of one run folder.

The holder is the process that made the file `.lock.N` with the highest N. It rewrites a counter there every second.
Taking over means creating the next N, which only one job can do. A waiting job times the counter by its own clock, so
clocks need not agree. `flock` is not used: on NFS it outlives a node that has vanished, and some Lustre mounts lack it.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from arcring.errors import ArcringError, UserError, is_wrong_path
from arcring.files import numbered_paths

FORMAT = 1
HEARTBEAT_SECONDS = 1.0
EXPIRY_SECONDS = 30.0
_POLL_SECONDS = 0.1
_LOCK = r"\.lock\.([0-9]+)"

log = logging.getLogger(__name__)


class Lease:
    """The right to write in a run folder. Only rank 0 takes it."""

    def __init__(self, run_dir: Path | str) -> None:
        self._run_dir = Path(run_dir).resolve()
        self._path: Path | None = None
        self._holder: dict[str, Any] = {}
        self._checked_at = 0.0
        self._released = threading.Event()
        self._heartbeat: threading.Thread | None = None

    def acquire(self, should_stop: Callable[[], bool]) -> bool:
        """Take the lease, waiting for it to expire if its holder is silent. Returns False if told to stop meanwhile."""
        try:
            self._run_dir.mkdir(parents=True, exist_ok=True)
            while True:
                number, path = max(numbered_paths(self._run_dir, _LOCK), default=(-1, None))
                if path and not self._wait_for_holder(path, should_stop):
                    return False
                if self._claim(number + 1):
                    break
        except OSError as error:
            raise (UserError if is_wrong_path(error) else ArcringError)(
                f"cannot write in the run folder {self._run_dir}: {error}. Choose another --out-dir, or check its disk."
            ) from error
        self._released.clear()
        self._heartbeat = threading.Thread(target=self._keep_alive, name="arcring-lease", daemon=True)
        self._heartbeat.start()
        return True

    def check(self) -> None:
        """Raise unless this job still holds the lease."""
        try:
            _, path = max(numbered_paths(self._run_dir, _LOCK), default=(-1, None))
            holder = _read(path) if path else None
        except OSError as error:
            raise ArcringError(f"cannot read the lock of {self._run_dir}: {error}. Check its disk.") from error
        if not holder or holder["token"] != self._holder.get("token"):
            cause = f"{_describe(holder)} took it over" if holder else "its lock file is gone"
            raise ArcringError(f"this job no longer holds {self._run_dir}: {cause}. It will write no more there.")

    def check_if_due(self) -> None:
        """As `check`, but cheap enough for every line of a log. A lease cannot be lost between two heartbeats."""
        now = time.time()  # The monotonic clock stands still while a machine sleeps.
        if not 0 <= now - self._checked_at < HEARTBEAT_SECONDS:
            self.check()
            self._checked_at = now

    def release(self) -> None:
        self._released.set()
        if self._heartbeat:
            self._heartbeat.join()
        with suppress(OSError, UserError):  # A file that stays behind expires.
            if self._path and self._is_ours(self._path):
                self._path.unlink()
        self._path = self._heartbeat = None

    def _is_ours(self, path: Path) -> bool:
        return (_read(path) or {}).get("token") == self._holder["token"]

    def _wait_for_holder(self, path: Path, should_stop: Callable[[], bool]) -> bool:
        """Wait until the holder is dead or its lease has expired. Raise if its heartbeat moves."""
        first, started, announced = _read(path), time.monotonic(), False
        while (holder := _read(path)) is not None and not _is_gone(holder, path):
            waited = time.monotonic() - started
            if holder and first and holder != first:
                raise UserError(
                    f"{self._run_dir} is in use by {_describe(holder)}. Stop that job, or choose another --out-dir."
                )
            # A lock file is empty only for an instant, unless the process that made it was killed.
            if waited > (EXPIRY_SECONDS if holder else 2 * HEARTBEAT_SECONDS):
                break
            if should_stop():
                return False
            if holder and not announced and waited > 2 * HEARTBEAT_SECONDS:
                log.info("%s is silent. Its lock expires in %.0f s.", _describe(holder), EXPIRY_SECONDS - waited)
                announced = True
            first = first or holder
            time.sleep(_POLL_SECONDS)
        return True

    def _claim(self, number: int) -> bool:
        path = self._run_dir / f".lock.{number}"
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            return False
        try:
            with os.fdopen(descriptor, "wb") as file:
                self._holder = _this_process() | {"token": uuid.uuid4().hex, "inode": os.fstat(descriptor).st_ino}
                file.write(self._record(0))
        except OSError:
            path.unlink(missing_ok=True)
            raise
        # Numbers restart after a release, so a slow contender can create its file while another holds the lease.
        rivals = [(n, other) for n, other in numbered_paths(self._run_dir, _LOCK) if other != path]
        if any(n > number or (n < number - 1 and _has_heartbeat(other)) for n, other in rivals):
            path.unlink(missing_ok=True)
            return False
        for _, other in rivals:
            other.unlink(missing_ok=True)
        self._path = path
        return True

    def _record(self, counter: int) -> bytes:
        """The lock file's content. Its length never changes, so it can be rewritten on a full disk."""
        return json.dumps(self._holder | {"format": FORMAT, "beat": f"{counter:012d}"}).encode()

    def _keep_alive(self) -> None:
        counter = 0
        while not self._released.wait(HEARTBEAT_SECONDS):
            counter += 1
            with suppress(OSError, UserError):  # The next write may work, and `check` reports a lost lease.
                if self._path and self._is_ours(self._path):
                    with self._path.open("r+b") as file:
                        file.write(self._record(counter))


def _read(path: Path) -> dict[str, Any] | None:
    """The holder in a lock file: None if there is no file, empty if it names no one."""
    try:
        holder = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        return {}
    if not isinstance(holder, dict):
        return {}
    if isinstance(holder.get("format"), int) and holder["format"] > FORMAT:
        raise UserError(f"a newer version made the lock {path}. Upgrade arcring, or delete it if that job has ended.")
    return holder if {"token", "host", "pid"} <= holder.keys() else {}


def _has_heartbeat(path: Path) -> bool:
    before = _read(path)
    if before is None or _is_gone(before, path):
        return False
    time.sleep(2 * HEARTBEAT_SECONDS)
    return _read(path) not in (before, None)


def _describe(holder: dict[str, Any]) -> str:
    return f"process {holder['pid']} on {holder['host']}"


def _this_process() -> dict[str, Any]:
    pid = os.getpid()
    return {"host": socket.gethostname(), "pid": pid, "machine": _machine(), "started": _start_time(pid)}


def _machine() -> str | None:
    """A name that two processes share only if they see the same process ids, which containers on one host do not."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


def _start_time(pid: int) -> str | None:
    """When the process began, since ids are reused. It is "dead" for a zombie, and None if /proc does not show it."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return "dead" if state in ("Z", "X") else fields[18]


def _is_gone(holder: dict[str, Any], path: Path) -> bool:
    """True if we can see from here that the holder is dead, or that this file is only a copy of its lock."""
    if not holder.get("machine") or holder["machine"] != _machine():
        return False
    try:
        if path.stat().st_ino != holder.get("inode"):
            return True
        os.kill(holder["pid"], 0)
    except (FileNotFoundError, ProcessLookupError):
        return True
    except PermissionError:
        pass
    return _start_time(holder["pid"]) not in (None, holder.get("started"))
