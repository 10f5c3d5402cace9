"""TensorBoard and Weights & Biases. Each is fed by a daemon thread, so training never waits for it."""

import importlib.util
import json
import logging
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from arcring.errors import UserError
from arcring.files import refuse_url, user_path, write_json
from arcring.telemetry.records import AXES, Record, last_record, plain

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 10.0
MAX_BACKLOG = 10_000  # lines
HANG_SECONDS = 300.0

# TensorBoard has one integer axis, so each of ours gets a folder: its name, the axis, its scale, and a prefix for tags.
_TENSORBOARD_FOLDERS = (
    ("by_step", "step", 1, ""),
    ("by_tokens", "tokens", 1, "by_tokens/"),
    ("by_milliseconds", "elapsed_s", 1000, "by_milliseconds/"),
)

Send = Callable[[list[Record]], None]


def require_trackers(*, tensorboard: bool, wandb_project: str | None) -> None:
    """Refuse a tracker that is not installed, or that could not write its files."""
    for name in [name for name, wanted in {"tensorboard": tensorboard, "wandb": wandb_project}.items() if wanted]:
        found = importlib.util.find_spec(name)
        # A folder of logs with the package's name is found too, but has no origin.
        if found is None or found.origin is None:
            raise UserError(f"logging to {name} needs that package. Install the extra: pip install 'arcring[{name}]'.")
    if tensorboard:
        refuse_url(os.environ.get("LOSSY_ARTIFACT_PATH", ""))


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
        require_trackers(tensorboard=tensorboard, wandb_project=wandb_project)
        run_dir = Path(run_dir).absolute()
        self._workers: list[_Worker] = []
        if tensorboard:
            self._workers.append(_Worker("tensorboard", run_dir, _tensorboard(run_dir, run_id, resume_step)))
        if wandb_project:
            # A service that the calling program started is left running.
            stop = _stop_wandb_service if "WANDB_SERVICE" not in os.environ else lambda: None
            self._workers.append(
                _Worker("wandb", run_dir, _wandb(run_dir, run_id, wandb_project, plain(settings)), stop)
            )

    def log(self, record: Mapping[str, Any]) -> None:
        for worker in self._workers:
            worker.send(plain(record))

    def close(self) -> None:
        """Let the trackers finish, for at most CLOSE_SECONDS in all."""
        workers, self._workers = self._workers, []
        deadline = time.monotonic() + CLOSE_SECONDS
        for worker in workers:
            worker.lines.put(None)
        for worker in workers:
            worker.wait(deadline)


class _Worker:
    """One tracker's thread. Its first failure or hang gives a warning, and from then on nothing is sent."""

    def __init__(
        self, name: str, run_dir: Path, session: AbstractContextManager[Send], stop: Callable[[], None] = lambda: None
    ) -> None:
        self._name, self._log_path, self._stop = name, run_dir / f"{name}.log", stop
        self.lines: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._busy_since: float | None = time.monotonic()
        self._is_off = False
        self._thread = threading.Thread(target=self._run, args=[session], name=f"arcring-{name}", daemon=True)
        self._thread.start()

    def send(self, record: Record) -> None:
        if self._is_off:
            return
        self.lines.put(record)
        now = time.monotonic()
        if now - (self._busy_since or now) > HANG_SECONDS or self.lines.qsize() > MAX_BACKLOG:
            self._abandon()

    def wait(self, deadline: float) -> None:
        self._thread.join(0 if self._is_off else deadline - time.monotonic())
        if self._thread.is_alive():
            self._abandon()

    def _run(self, session: AbstractContextManager[Send]) -> None:
        self._write_log("started")
        try:
            with session as send:
                self._feed(send)
        except BaseException as error:  # A library may call sys.exit.
            self._write_log(traceback.format_exc())
            self._turn_off(f"{type(error).__name__}: {error}")
        self._stop()

    def _feed(self, send: Send) -> None:
        while not self._is_off:
            self._busy_since = None
            waiting = [self.lines.get()]
            waiting += [self.lines.get() for _ in range(min(self.lines.qsize(), 100))]
            self._busy_since = time.monotonic()
            send([record for record in waiting if record is not None])
            if None in waiting:
                return

    def _abandon(self) -> None:
        if self._is_off:
            return
        self._write_log("it does not answer")
        self._turn_off("it does not answer")
        # Stopping can hang as the tracker does.
        cleanup = threading.Thread(target=self._stop, daemon=True)
        cleanup.start()
        cleanup.join(0.5)

    def _turn_off(self, cause: str) -> None:
        was_off, self._is_off = self._is_off, True
        if not was_off:
            logger.warning(
                "%s is off until the next start: %s. metrics.jsonl has every line. See %s.",
                *(self._name, " ".join(cause.split()).rstrip("."), self._log_path),
            )

    def _write_log(self, text: str) -> None:
        with suppress(OSError), self._log_path.open("a", errors="replace") as file:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=file)


@contextmanager
def _tensorboard(run_dir: Path, run_id: str, resume_step: int) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    lossy = os.environ.get("LOSSY_ARTIFACT_PATH")
    root = user_path(lossy) / "tensorboard" / run_id if lossy else run_dir / "tensorboard"
    resumed_at = dict.fromkeys(AXES, 0) | last_record(run_dir, resume_step) | {"step": resume_step}

    def send(records: list[Record]) -> None:
        for writer, (_, axis, scale, prefix) in zip(writers, _TENSORBOARD_FOLDERS, strict=True):
            for record in records:
                for tag, value in _metrics(record).items():
                    writer.add_scalar(prefix + tag, value, round(record[axis] * scale))
            writer.flush()

    with ExitStack() as stack:
        writers = []
        for folder, axis, scale, _ in _TENSORBOARD_FOLDERS:
            purge_step = round(resumed_at[axis] * scale) + 1 if resume_step else 0
            writers.append(stack.enter_context(SummaryWriter(root / folder, purge_step=purge_step, max_queue=1000)))
        yield send


@contextmanager
def _wandb(run_dir: Path, run_id: str, project: str, settings: Record) -> Iterator[Send]:
    """W&B cannot purge steps. So a file records the last step of each series, and repeated steps are not sent."""
    import wandb

    # `init` would ask for a key on the terminal, which suspends a job that runs in the background.
    needs_login = wandb.setup().settings.mode not in ("offline", "dryrun", "disabled") and wandb.run is None
    if needs_login and not wandb.login(prompt=False, verify=False):
        raise UserError("there is no API key. Run `wandb login`, or set WANDB_API_KEY")

    sent_path, sent = run_dir / "wandb" / "sent.json", {}
    with suppress(OSError, ValueError):
        if (earlier := json.loads(sent_path.read_text()))["run"] == [project, run_id]:
            sent = earlier["steps"]

    def send(records: list[Record]) -> None:
        fresh = [record for record in records if record["step"] > sent.get(_series(record), -1)]
        sent.update({_series(record): record["step"] for record in fresh})
        write_json(sent_path, {"format": 1, "run": [project, run_id], "steps": sent})
        for record in fresh:
            run.log({axis: record[axis] for axis in AXES} | _metrics(record))

    run = wandb.init(
        project=project,
        id=run_id,
        name=os.environ.get("WANDB_NAME", run_dir.name),
        dir=run_dir,
        config=settings,
        resume="allow",
        reinit="create_new",  # The calling program may have a run of its own.
        allow_val_change=True,
        settings=wandb.Settings(console="off", silent=True),
    )
    try:
        run.define_metric("*", step_metric="step")
        yield send
    finally:
        run.finish()


def _stop_wandb_service() -> None:
    """This also removes W&B's exit hook, which would wait for an unreachable server."""
    with suppress(Exception, SystemExit):
        sys.modules["wandb"].teardown()


def _series(record: Record) -> str:
    """`train`, or for example `validation/eval`."""
    return "/".join(str(record[key]) for key in ("kind", "name") if record.get(key) is not None)


def _metrics(record: Record) -> dict[str, float]:
    numbers = {key: value for key, value in record.items() if isinstance(value, int | float) and key not in AXES}
    for source, values in record.get("by_source", {}).items():
        numbers |= {f"by_source/{source}/{key}": value for key, value in values.items() if value is not None}
    return {f"{_series(record)}/{key}": float(value) for key, value in numbers.items()}
