"""Refusing a run that would replace or remove a user's file, or one of its own inputs. Nothing here writes."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

from arcring.checkpoint import folder
from arcring.checkpoint.folder import CONFIG_FILE
from arcring.checkpoint.reading import METADATA, is_saved
from arcring.checkpoint.recovery import refuse_single
from arcring.config.settings import LaunchSettings
from arcring.errors import UserError
from arcring.files import user_path
from arcring.inference.results import refuse_foreign_results
from arcring.tasks.sources import parse_source, source_reads
from arcring.telemetry.records import EVENTS_FILE, METRICS_FILE, STATUS_FILE
from arcring.training.setup import Setup, results_folder

STOP_FILE = "STOP"
# The keys by which a run knows its own files. A log is judged by its first line.
KEYS = {
    CONFIG_FILE: {"format", "run_id", "settings", "versions"},
    STATUS_FILE: {"format", "state", "time"},
    EVENTS_FILE: {"format", "event", "step", "time"},
    METRICS_FILE: {"kind", "step", "tokens", "elapsed_s"},
}
LOCK_KEYS = {"token", "host", "pid"}
RESULT_FILES = ("submission.json", "scores.json", "protocol.json")
MOST_BYTES = 1 << 24


def require_vacant(run_dir: Path, launch: LaunchSettings) -> None:
    """Before the lock is taken: the names that every run uses."""
    if os.path.isdir(run_dir):  # noqa: PTH112  (Path.is_dir raises for a path that the lock will explain)
        refuse_single(run_dir)
        for name in KEYS:
            with suppress(OSError):
                if launch.config is not None and user_path(launch.config).samefile(run_dir / name):
                    raise _overwrites_input(run_dir / name, "--config", "--out-dir")
        _refuse(_users_files(run_dir))


def require_vacant_for(setup: Setup, run_dir: Path, world_size: int) -> None:
    """Once the settings are known: the names that only some runs use, and the results."""
    _refuse(_users_optional_files(setup, run_dir, world_size))
    settings = setup.record.settings
    sources = [*settings.data.train_data, *(each.source for each in setup.eval_sets)]
    for eval_set, name, source in product(setup.eval_sets, RESULT_FILES, sources):
        path = results_folder(settings.launch) / eval_set.name / name
        # Asking a large source takes long, so only one that lies above the file is asked.
        if path.resolve().is_relative_to(Path(parse_source(source).location).resolve()) and source_reads(source, path):
            raise _overwrites_input(path, source, "--results-dir")
    if settings.evaluation.test_epochs or settings.evaluation.test_every_steps:
        for eval_set in setup.eval_sets:
            refuse_foreign_results(results_folder(settings.launch) / eval_set.name)


def _overwrites_input(path: Path, source: str, flag: str) -> UserError:
    return UserError(f"the run would overwrite {path}, which it reads as {source}. Move it, or choose another {flag}.")


def _refuse(paths: Iterator[Path]) -> None:
    if names := list(map(str, paths)):
        raise UserError(
            f"a run would replace, change or remove {', '.join(names)}, which no run of arcring wrote. "
            f"Move {'them' if names[1:] else 'it'}, or choose another --out-dir."
        )


def _users_files(run_dir: Path) -> Iterator[Path]:
    """Where a run has been, a file that cannot be parsed is the run's own, damaged."""
    has_run = _has_run(run_dir)
    locks = [path.name for path in run_dir.glob(".lock.*") if re.fullmatch(r"\.lock\.[0-9]+", path.name)]
    for name, keys in (KEYS | dict.fromkeys(locks, LOCK_KEYS)).items():
        is_ours = _has_keys(run_dir / name, keys)
        if is_ours is False or (is_ours is None and _has_content(run_dir / name) and not has_run):
            yield run_dir / name
    if (run_dir / STOP_FILE).is_dir() or (_has_content(run_dir / STOP_FILE) and not has_run):
        yield run_dir / STOP_FILE
    for name in folder.LINKS:
        path = run_dir / name
        if not _is_link_or_its_copy(path) and (name != folder.BEST or not _is_plain_file(path) or _has_best(run_dir)):
            yield path


def _users_optional_files(setup: Setup, run_dir: Path, world_size: int) -> Iterator[Path]:
    settings, has_run = setup.record.settings, _has_run(run_dir)
    if settings.saving.keep_best is not None and not _is_link_or_its_copy(run_dir / folder.BEST):
        yield run_dir / folder.BEST
    if settings.launch.profile:
        if (run_dir / "profile").is_file():
            yield run_dir / "profile"
        for path in (run_dir / "profile" / f"rank{rank}.json" for rank in range(world_size)):
            if _has_content(path) and not (has_run and b'"schemaVersion"' in _head(path, 1024)):
                yield path
    for name, is_on in {"tensorboard": settings.logging.tensorboard, "wandb": settings.logging.wandb_project}.items():
        if is_on and _has_content(run_dir / f"{name}.log") and not has_run:
            yield run_dir / f"{name}.log"
    sent = run_dir / "wandb" / "sent.json"
    if settings.logging.wandb_project and _has_content(sent) and not _has_keys(sent, {"format", "run", "steps"}):
        yield sent


def _has_run(run_dir: Path) -> bool:
    return any(_has_keys(run_dir / name, keys) for name, keys in KEYS.items())


def _has_best(run_dir: Path) -> bool:
    """Whether a start may make the link `best`."""
    return any(name.endswith(folder.FORCE) for name in folder.numbered_names(run_dir))


def _has_keys(path: Path, keys: set[str]) -> bool | None:
    """None if the file is absent, or is not JSON. A newer format is refused where the file is read."""
    if not path.is_file():
        return False if path.exists() else None
    try:
        with path.open("rb") as file:
            value = json.loads(file.readline(MOST_BYTES) if path.suffix == ".jsonl" else file.read(MOST_BYTES))
    except (ValueError, RecursionError, FileNotFoundError):  # A lock may go at any time.
        return None
    return isinstance(value, dict) and keys <= value.keys()


def _has_content(path: Path) -> bool:
    """A power cut can leave a file of zeros."""
    return path.is_dir() or bool(_head(path, MOST_BYTES).strip(b"\0 \r\n"))


def _head(path: Path, size: int) -> bytes:
    with suppress(FileNotFoundError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size)
    return b""


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _is_link_or_its_copy(path: Path) -> bool:
    """Or absent. Tools that copy a link make a folder of it, or a file that holds its target."""
    if path.is_symlink():
        return folder.is_checkpoint_name(path.readlink().name)
    if path.is_dir():
        is_empty = not any(path.iterdir())
        return is_empty or is_saved(path) or (path / METADATA).exists() or path.name == folder.CYCLING_LINK
    return not _has_content(path) or b"AtomicDirectory_checkpoint_" in _head(path, 4096)
