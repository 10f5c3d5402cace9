"""Hands log lines to TensorBoard and Weights & Biases.

Each tracker lives in a process of its own (`tracker_process`), behind a pipe that never blocks. So its imports,
threads, signal handlers, exit hooks, crashes and hangs cannot touch training.
"""

import contextlib
import importlib.util
import logging
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from arcring.errors import UserError
from arcring.telemetry.records import encode, plain

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 3.0
MAX_BACKLOG_BYTES = 16 << 20


def require_trackers(*, tensorboard: bool, wandb_project: str | None) -> list[str]:
    """The names of the trackers that are asked for. One that is not installed is refused."""
    names = [name for name, wanted in {"tensorboard": tensorboard, "wandb": wandb_project}.items() if wanted]
    for name in names:
        found = importlib.util.find_spec(name)
        # A folder of logs with the package's name is found too, but has no origin.
        if found is None or found.origin is None:
            raise UserError(f"logging to {name} needs that package. Install the extra: pip install 'arcring[{name}]'.")
    return names


class Trackers:
    """The trackers of one run, on rank 0."""

    def __init__(
        self,
        run_dir: Path,
        *,
        run_id: str,
        settings: dict[str, Any],
        resume_step: int,
        tensorboard: bool,
        wandb_project: str | None,
    ) -> None:
        run_dir = Path(run_dir).absolute()
        names = require_trackers(tensorboard=tensorboard, wandb_project=wandb_project)
        self._pipes = [_Pipe(name, run_dir / f"{name}.log") for name in names]
        run = {"run_id": run_id, "settings": settings, "resume_step": resume_step, "wandb_project": wandb_project}
        self.log({"run_dir": run_dir, **run})

    def log(self, record: Mapping[str, Any]) -> None:
        for pipe in self._pipes:
            pipe.send(encode(plain(record)))

    def close(self) -> None:
        """Let the trackers finish, for at most CLOSE_SECONDS in all."""
        pipes, self._pipes = self._pipes, []
        deadline = time.monotonic() + CLOSE_SECONDS
        while (pipes := [pipe for pipe in pipes if not pipe.try_to_finish()]) and time.monotonic() < deadline:
            time.sleep(0.02)
        for pipe in pipes:
            pipe.leave()


class _Pipe:
    """One tracker's process. At its first failure there is a warning, and from then on nothing is sent."""

    def __init__(self, name: str, log_path: Path) -> None:
        self._name, self._log_path = name, log_path
        self._backlog = bytearray()
        self._is_off = False
        self._log_start = 0
        try:
            log_path.parent.mkdir(parents=True, exist_ok=True)
            with log_path.open("ab") as log:
                self._log_start = log.tell()
                command = [sys.executable, "-m", "arcring.telemetry.tracker_process", name]
                # In its own session, the tracker outlives a Ctrl-C and receives the last steps.
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0, start_new_session=True
                )
        except OSError as error:
            self._turn_off(str(error))
            return
        assert self._process.stdin is not None
        self._input = self._process.stdin
        os.set_blocking(self._input.fileno(), False)

    def send(self, line: bytes) -> None:
        if self._is_off:
            return
        self._backlog += line
        self._push()
        if self._process.poll() is not None:
            self._give_up(self._last_words())
        elif len(self._backlog) > MAX_BACKLOG_BYTES:
            self._give_up("it does not answer")

    def try_to_finish(self) -> bool:
        if self._is_off:
            return True
        self._push()
        if not self._backlog:
            self._input.close()
        if self._process.poll():
            self._give_up(self._last_words())
        return self._process.returncode is not None

    def leave(self) -> None:
        """Stop waiting. A process that has all its lines may go on: it ends itself if it takes too long."""
        if self._backlog:
            self._give_up("it does not answer")
        else:
            logger.warning("%s has not finished yet, and gets half a minute more in the background.", self._name)

    def _push(self) -> None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            while self._backlog:
                del self._backlog[: os.write(self._input.fileno(), self._backlog)]

    def _give_up(self, cause: str) -> None:
        self._process.kill()
        self._input.close()
        self._turn_off(cause)

    def _turn_off(self, cause: str) -> None:
        self._is_off = True
        self._backlog.clear()
        logger.warning(
            "%s is off until the next start: %s. metrics.jsonl has every line. See %s.",
            *(self._name, cause.rstrip("."), self._log_path),
        )

    def _last_words(self) -> str:
        with contextlib.suppress(OSError):
            lines = self._log_path.read_bytes()[self._log_start :].decode(errors="replace").strip().splitlines()
            if lines:
                return lines[-1]
        return f"it ended with status {self._process.returncode}"
