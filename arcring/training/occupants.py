"""Refusing a run that would replace or remove a user's file, or one of its own inputs."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from arcring.checkpoint import folder
from arcring.checkpoint.folder import CONFIG_FILE
from arcring.checkpoint.reading import METADATA, is_saved
from arcring.checkpoint.recovery import refuse_single
from arcring.config.settings import LaunchSettings, Settings
from arcring.errors import UserError
from arcring.files import user_path
from arcring.outputs import check_output, is_same_path
from arcring.tasks.sources import parse_source, source_reads
from arcring.tasks.splits import EvalSet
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
SUMMARY_KEYS = {"format", "name", "step", "protocol"}
SUMMARIES = ("scores.json", "protocol.json")
MOST_BYTES = 1 << 24


def require_vacant(run_dir: Path, launch: LaunchSettings) -> None:
    """Before the lock is taken: the names that every run uses."""
    if not os.path.isdir(run_dir):  # noqa: PTH112  (Path.is_dir raises for a path that the lock will explain)
        return
    refuse_single(run_dir)
    for path in (run_dir / name for name in KEYS):
        if launch.config is not None and is_same_path(user_path(launch.config), path):
            raise UserError(f"the run would overwrite {path}, which it reads as --config. Choose another --out-dir.")
    locks = [path.name for path in run_dir.glob(".lock.*") if re.fullmatch(r"\.lock\.[0-9]+", path.name)]
    # A file named `best` is in the way only of a run that has kept a best checkpoint, or is about to.
    has_best = any(path.name.endswith(folder.FORCE) for path in folder.numbered(run_dir))
    best = run_dir / folder.BEST
    links = [name for name in folder.LINKS if name != folder.BEST or has_best or best.is_symlink() or best.is_dir()]
    _refuse(run_dir, {**KEYS, **dict.fromkeys(locks, LOCK_KEYS), STOP_FILE: None}, links)


def require_vacant_for(setup: Setup, run_dir: Path, world_size: int) -> None:
    """Once the settings are known: the names that only some runs use, and the results."""
    settings = setup.record.settings
    files: dict[str, set[str] | None] = {}
    if settings.launch.profile:
        files |= {f"profile/rank{rank}.json": {"schemaVersion"} for rank in range(world_size)}
    if settings.logging.tensorboard:
        files["tensorboard.log"] = None
    if settings.logging.wandb_project:
        files |= {"wandb.log": None, "wandb/sent.json": {"format", "run", "steps"}}
    _refuse(run_dir, files, [folder.BEST] if settings.saving.keep_best is not None else [])
    require_vacant_results(settings, setup.eval_sets, run_dir)


def require_vacant_results(settings: Settings, sets: list[EvalSet], run_dir: Path) -> None:
    files: dict[str, set[str] | None] = {}
    is_read = partial(_is_read, [*settings.data.train_data, *(each.source for each in sets)])
    for results in (results_folder(settings.launch) / each.name for each in sets):
        for name in ("submission.json", *SUMMARIES):
            check_output("--results-dir", results / name, is_read=is_read)
        if results.is_relative_to(run_dir):
            inside = results.relative_to(run_dir)
            files |= {str(inside / name): SUMMARY_KEYS for name in SUMMARIES}
            if not any((results / name).exists() for name in SUMMARIES):
                files[str(inside / "submission.json")] = None
    _refuse(run_dir, files, [])


def _is_read(sources: list[str], path: Path) -> bool:
    """Asking a large source takes long, so only one that lies above the file is asked."""
    above = [each for each in sources if path.resolve().is_relative_to(Path(parse_source(each).location).resolve())]
    return any(source_reads(source, path) for source in above)


def _refuse(run_dir: Path, files: Mapping[str, set[str] | None], links: list[str]) -> None:
    """`files` has the keys of each JSON file that the run writes, and None for any other."""
    foreign = [run_dir / name for name in links if not _is_link_or_its_copy(run_dir / name)]
    if names := [str(path) for path in (*_users_files(run_dir, files), *foreign)]:
        raise UserError(
            f"a run would replace, change or remove {', '.join(names)}, which no run of arcring wrote. "
            f"Move {'them' if names[1:] else 'it'}, or choose another --out-dir."
        )


def _users_files(run_dir: Path, files: Mapping[str, set[str] | None]) -> Iterator[Path]:
    """A JSON file is known by its keys. Any other is the run's own, perhaps damaged, if a run has been here."""
    has_run = any(_has_keys(run_dir / name, keys) for name, keys in KEYS.items())
    for name, keys in files.items():
        path = run_dir / name
        is_ours = None if keys is None else _has_keys(path, keys)
        if path.parent.is_file():
            yield path.parent
        elif is_ours is False or path.is_dir() or (is_ours is None and _head(path) and not has_run):
            yield path


def _has_keys(path: Path, keys: set[str]) -> bool | None:
    """None if the file is absent, or is not JSON. A newer format is refused where the file is read."""
    if path.exists() and not path.is_file():
        return False
    text = _head(path)
    try:
        value = json.loads(text.partition(b"\n")[0] if path.suffix == ".jsonl" else text)
    except (ValueError, RecursionError):
        return None
    return isinstance(value, dict) and keys <= value.keys()


def _head(path: Path) -> bytes:
    """A file's first bytes. The zeros that a power cut can leave count as nothing."""
    with suppress(FileNotFoundError):  # A lock may go at any time.
        if path.is_file():
            with path.open("rb") as file:
                return file.read(MOST_BYTES).strip(b"\0 \r\n")
    return b""


def _is_link_or_its_copy(path: Path) -> bool:
    """Or absent. Tools that copy a link make a folder of it, or a file that holds its target."""
    if path.is_symlink():
        return folder.is_checkpoint_name(path.readlink().name)
    if path.is_dir():
        is_empty = not any(path.iterdir())
        return is_empty or is_saved(path) or (path / METADATA).exists() or path.name == folder.CYCLING_LINK
    return not (text := _head(path)) or b"AtomicDirectory_checkpoint_" in text[:4096]
