"""Where a launch starts: at the newest checkpoint, at the step that --rewind names, or anew. Rank 0 decides."""

import logging
from dataclasses import dataclass
from pathlib import Path

from arcring.checkpoint import Checkpoint, Lease, folder, open_checkpoint, recover
from arcring.checkpoint.folder import CONFIG_FILE, configured_run_id, left_behind, run_id_of
from arcring.checkpoint.reading import Sharded
from arcring.checkpoint.recovery import checkpoint_at, leave_behind
from arcring.telemetry.records import METRICS_FILE, log_event, truncate_metrics
from arcring.training.divergence import unused_rewind

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None
    """Verified. At step 0 under --rewind, only the run's settings come from it."""
    step: int
    rewinds: list[str] | None = None
    """If this launch goes back: all values of --rewind that the run has acted on, with this launch's."""

    @property
    def is_anew(self) -> bool:
        return self.checkpoint is None or (self.rewinds is not None and not self.step)


def find_start(run_dir: Path, lease: Lease | None, rewind: int | str | None) -> Start:
    """Puts the folder in order after a crash, and moves nothing else.

    Checkpoints record each value of --rewind, so it acts once. Until the next save, going back again changes nothing.
    """
    return _start(run_dir, recover(run_dir, lease), rewind)


def foresee_start(run_dir: Path, rewind: int | str | None) -> Start:
    """What `find_start` would find. It needs no lock, and changes nothing."""
    newest = open_checkpoint(run_dir) if any(run_dir.glob("AtomicDirectory_checkpoint_*")) else None
    return _start(run_dir, newest, rewind)


def _start(run_dir: Path, newest: Checkpoint | None, rewind: int | str | None) -> Start:
    plain = Start(newest.path, newest.step) if newest else Start(None, 0)
    if rewind is None:
        return plain
    step = int(str(rewind).partition(":")[0])
    used = newest.state.get("progress", {}).get("rewinds", []) if newest else []
    if str(rewind) in used:
        logger.info(
            "--rewind %s has been done, so the run resumes. --rewind %s goes back again.",
            *(rewind, unused_rewind(step, used)),
        )
        return plain
    if step:
        return Start(checkpoint_at(run_dir.resolve(), step).path, step, [*used, str(rewind)])
    if newest is None and run_dir.is_dir() and (earlier := left_behind(run_dir, configured_run_id(run_dir))):
        newest = Sharded(earlier)
    return Start(newest.path if newest else None, 0, [*used, str(rewind)])


def keep_aside(run_dir: Path, start: Start) -> None:
    """Move what this launch would replace to a new folder `earlier_N`. A plain resume only repeats lost steps."""
    run_dir, log = run_dir.resolve(), run_dir / METRICS_FILE
    destination, own = folder.next_earlier_folder(run_dir), configured_run_id(run_dir)
    if (run_dir / CONFIG_FILE).exists() and own is None:
        logger.warning("%s is damaged. It is kept as %s.", CONFIG_FILE, folder.set_aside(run_dir / CONFIG_FILE).name)
    if start.checkpoint is None and start.rewinds is None and log.exists() and log.stat().st_size:
        logger.warning("%s has logged steps but no checkpoint, so the run begins again at step 0", run_dir)
    is_other_run = start.checkpoint is None or own not in (None, run_id_of(start.checkpoint))
    if is_other_run or start.rewinds is not None:
        truncate_metrics(run_dir, 0 if is_other_run else start.step, keep_in=destination)
    if start.rewinds is not None:
        leave_behind(run_dir, None if start.is_anew else start.checkpoint, destination)
        log_event(run_dir, "rewind", start.step)
    if destination.exists():
        if own is not None:
            (destination / CONFIG_FILE).write_bytes((run_dir / CONFIG_FILE).read_bytes())
        logger.info("starting at step %d; the work that this replaces is kept in %s", start.step, destination)
