"""TensorBoard and Weights & Biases. Each is fed by a daemon thread, so training never waits for it."""

import importlib.util
import json
import logging
import math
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

from arcring.config.settings import LoggingSettings
from arcring.errors import UserError
from arcring.files import refuse_url, user_path, write_json
from arcring.runtime.stopping import Background
from arcring.telemetry.records import AXES, Record, plain

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 10.0
HANG_SECONDS = 300.0
"""A tracker that falls this far behind the run is turned off."""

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
        # A folder of logs with the package's name counts as a package too, but one with no origin.
        if found is None or found.origin is None:
            raise UserError(f"logging to {name} needs that package. Install the extra: pip install 'arcring[{name}]'.")
    if tensorboard:
        refuse_url(os.environ.get("LOSSY_ARTIFACT_PATH", ""))


class Trackers:
    """The trackers of one run, on rank 0. `config` is its config.json, and `clock` its current value on each axis."""

    def __init__(self, run_dir: Path, options: LoggingSettings, config: Record, clock: Record) -> None:
        run_dir = run_dir.absolute()
        self._workers: list[_Worker] = []
        if options.tensorboard:
            self._workers.append(_Worker("tensorboard", run_dir, _tensorboard(run_dir, config["run_id"], clock)))
        if project := options.wandb_project:
            # A service that the calling program started is left running.
            stop = _stop_wandb_service if "WANDB_SERVICE" not in os.environ else lambda: None
            session = _wandb(run_dir, config["run_id"], project, plain(config["settings"]))
            self._workers.append(_Worker("wandb", run_dir, session, stop))

    def log(self, record: Mapping[str, Any]) -> None:
        for worker in self._workers:
            worker.send(plain(record))

    def close(self) -> None:
        """Let the trackers finish, for at most CLOSE_SECONDS in all."""
        deadline = time.monotonic() + CLOSE_SECONDS
        for worker in self._workers:
            worker.send(None)
        for worker in self._workers:
            worker.wait(deadline)


class _Worker:
    """One tracker's thread. Its first failure or hang gives a warning, and from then on nothing is sent."""

    def __init__(
        self, name: str, run_dir: Path, session: AbstractContextManager[Send], stop: Callable[[], None] = lambda: None
    ) -> None:
        self._name, self._log_path, self._stop = name, run_dir / f"{name}.log", stop
        self._lines: queue.SimpleQueue[tuple[float, Record | None]] = queue.SimpleQueue()
        self._behind_since = time.monotonic()
        """When the oldest line that it has not yet sent was logged."""
        self._is_off = False
        self._thread = threading.Thread(target=self._run, args=[session], name=f"arcring-{name}", daemon=True)
        self._thread.start()

    def send(self, record: Record | None) -> None:
        """None ends the session."""
        if time.monotonic() - self._behind_since > HANG_SECONDS:
            self._turn_off("it does not answer")
        if not self._is_off:
            self._lines.put((time.monotonic(), record))

    def wait(self, deadline: float) -> None:
        self._thread.join(0 if self._is_off else deadline - time.monotonic())
        if self._thread.is_alive():
            self._turn_off("it does not answer")

    def _run(self, session: AbstractContextManager[Send]) -> None:
        try:
            with session as send:
                records: list[Record | None] = []
                while not self._is_off and None not in records:
                    self._behind_since = math.inf
                    waiting = [self._lines.get() for _ in range(min(max(1, self._lines.qsize()), 100))]
                    self._behind_since, records = waiting[0][0], [record for _, record in waiting]
                    send([record for record in records if record is not None])
        except BaseException as error:  # A library may call sys.exit.
            self._turn_off(f"{type(error).__name__}: {error}", traceback.format_exc())
        self._stop()

    def _turn_off(self, cause: str, details: str = "") -> None:
        was_off, self._is_off = self._is_off, True
        if was_off:
            return
        with suppress(OSError), self._log_path.open("a", errors="replace") as file:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), details or cause, file=file)
        logger.warning(
            "%s is off until the next start: %s. metrics.jsonl has every line. See %s.",
            *(self._name, " ".join(cause.split()).rstrip("."), self._log_path),
        )
        Background(self._stop).join(0.5)  # Stopping a tracker that hangs can hang too.


@contextmanager
def _tensorboard(run_dir: Path, run_id: str, clock: Record) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    lossy = os.environ.get("LOSSY_ARTIFACT_PATH")
    root = user_path(lossy) / "tensorboard" / run_id if lossy else run_dir / "tensorboard"

    def send(records: list[Record]) -> None:
        for writer, (_, axis, scale, prefix) in zip(writers, _TENSORBOARD_FOLDERS, strict=True):
            for record in records:
                for tag, value in _metrics(record).items():
                    writer.add_scalar(prefix + tag, value, round(record[axis] * scale))
            writer.flush()

    with ExitStack() as stack:
        writers = []
        for folder, axis, scale, _ in _TENSORBOARD_FOLDERS:
            purge_step = round(clock[axis] * scale) + 1 if clock["step"] else 0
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
    return dict(_numbers(_series(record), {key: value for key, value in record.items() if key not in AXES}))


def _numbers(name: str, value: object) -> Iterator[tuple[str, float]]:
    """A table such as `by_solver` or `by_source` gives a curve for each number in it."""
    if isinstance(value, int | float):
        yield name, float(value)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _numbers(f"{name}/{key}", each)
