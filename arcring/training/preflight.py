"""Checks before step 1. They refuse a job that could not run, could not keep its work, or would harm a user's files."""

import errno
import json
import logging
import os
import re
import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from arcring.checkpoint import folder
from arcring.checkpoint.folder import CONFIG_FILE
from arcring.checkpoint.reading import METADATA, is_saved
from arcring.checkpoint.recovery import refuse_single
from arcring.config.settings import LaunchSettings, Settings
from arcring.errors import UserError
from arcring.files import user_path
from arcring.outputs import check_output, is_same_path
from arcring.runtime.world import World
from arcring.tasks.sources import parse_source, source_reads
from arcring.tasks.splits import EvalSet
from arcring.telemetry.records import EVENTS_FILE, METRICS_FILE, STATUS_FILE
from arcring.training.setup import Setup, results_folder

logger = logging.getLogger(__name__)

GPU_PRESETS = ("gpu", "gpu-20", "arc2")
LAG_SECONDS = 20.0
"""How long a shared file system may take to show another node's new file."""
STOP_FILE = "STOP"
# A run recognises its own JSON files by these keys. In a log, the first line must have them.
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


def warn_of_gpu_preset(launch: LaunchSettings, device: torch.device) -> None:
    if launch.config in GPU_PRESETS and launch.device == "auto" and device.type == "cpu":
        logger.warning(
            "the preset %s is sized for a GPU, but torch finds none, so it will be very slow. "
            "The presets demo and cpu suit this machine.",
            launch.config,
        )


def require_usable_folder(run_dir: Path, world: World) -> None:
    """Collective. Rank 0 makes a symbolic link in the run folder, and every rank must see it."""
    # It is named like any temporary file, so that the next start clears it after a kill.
    probe = run_dir / world.on_main(lambda: f".probe.{uuid.uuid4().hex[:8]}.tmp")
    try:
        world.on_main(lambda: _make_link(probe))
        visible = world.on_all_unless_stopped(lambda: _appears(probe), None)  # This does not count against --timeout.
    finally:
        if world.is_main:
            probe.unlink(missing_ok=True)
    places = world.gather((visible, f"{run_dir.absolute()} on {socket.gethostname()}"))
    for rank, (visible, place) in enumerate(places):
        if not visible:
            raise UserError(
                f"the nodes do not share the run folder: what rank 0 writes in {places[0][1]} does not reach rank "
                f"{rank} in {place}. Give all nodes one --out-dir on a shared file system, such as NFS or Lustre."
            )


def _make_link(link: Path) -> None:
    try:
        link.symlink_to("target")
        link.readlink()  # Some file systems write a plain file in its place.
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"the file system of {link.parent} has no symbolic links ({error.strerror}), and checkpoints need them. "
            "Choose an --out-dir on a POSIX file system, not on FAT, SMB or a mounted bucket."
        ) from None


def _appears(link: Path) -> bool:
    deadline = time.monotonic() + LAG_SECONDS
    while not os.path.lexists(link) and time.monotonic() < deadline:
        time.sleep(0.2)
        with suppress(OSError):  # NFS remembers that a name was absent. Opening the folder makes it ask again.
            os.close(os.open(next(each for each in link.absolute().parents if each.is_dir()), os.O_RDONLY))
    return os.path.lexists(link)


def require_compiler(device: torch.device) -> None:
    """Try torch.compile on one addition. On a GPU that Inductor does not support, turn it off instead."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 7:
        logger.warning("torch.compile needs a GPU of compute capability 7.0 or more, so this run is not compiled")
        torch.compiler.set_stance("force_eager")
        return
    try:
        torch.compile(lambda tensor: tensor + 1)(torch.zeros(2, device=device))
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"--compile does not work here ({cause}). It needs a C++ compiler and Python's headers (build-essential "
            "and python3-dev on Debian), and Triton on a GPU. Install them, or use --no-compile."
        ) from None


def require_vacant(run_dir: Path, launch: LaunchSettings) -> None:
    """Refuse a folder in which a user's file has a name that every run uses. Call this before taking the lock."""
    if not os.path.isdir(run_dir):  # noqa: PTH112  (Path.is_dir raises for a path that the lock will explain)
        return
    refuse_single(run_dir)
    for path in (run_dir / name for name in KEYS):
        if launch.config is not None and is_same_path(user_path(launch.config), path):
            raise UserError(f"the run would overwrite {path}, which it reads as --config. Choose another --out-dir.")
    locks = [path.name for path in run_dir.glob(".lock.*") if re.fullmatch(r"\.lock\.[0-9]+", path.name)]
    # A user's file named `best` is in the way only if the run may create that link, as when it has a kept checkpoint.
    has_best = any(path.name.endswith(folder.FORCE) for path in folder.numbered(run_dir))
    best = run_dir / folder.BEST
    links = [name for name in folder.LINKS if name != folder.BEST or has_best or best.is_symlink() or best.is_dir()]
    _refuse(run_dir, {**KEYS, **dict.fromkeys(locks, LOCK_KEYS), STOP_FILE: None}, links)


def require_vacant_for(setup: Setup, run_dir: Path, world_size: int) -> None:
    """Like `require_vacant`, for the file names that depend on the run's settings."""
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
    """Listing a large source takes long, so only the sources whose folder holds `path` are checked."""
    above = [each for each in sources if path.resolve().is_relative_to(Path(parse_source(each).location).resolve())]
    return any(source_reads(source, path) for source in above)


def _refuse(run_dir: Path, files: Mapping[str, set[str] | None], links: list[str]) -> None:
    """`files` maps each name that the run writes to that file's JSON keys, or to None if it is not JSON."""
    foreign = [run_dir / name for name in links if not _is_link_or_its_copy(run_dir / name)]
    if names := [str(path) for path in (*_users_files(run_dir, files), *foreign)]:
        raise UserError(
            f"a run would replace, change or remove {', '.join(names)}, which no run of arcring wrote. "
            f"Move {'them' if names[1:] else 'it'}, or choose another --out-dir."
        )


def _users_files(run_dir: Path, files: Mapping[str, set[str] | None]) -> Iterator[Path]:
    """A JSON file belongs to a run if it has the right keys. Other files do if a run has used this folder before."""
    has_run = any(_has_keys(run_dir / name, keys) for name, keys in KEYS.items())
    for name, keys in files.items():
        path = run_dir / name
        is_ours = None if keys is None else _has_keys(path, keys)
        if path.parent.is_file():
            yield path.parent
        elif is_ours is False or path.is_dir() or (is_ours is None and _head(path) and not has_run):
            yield path


def _has_keys(path: Path, keys: set[str]) -> bool | None:
    """Whether the file is a JSON object with these keys. None if it is absent or is not JSON."""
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
    with suppress(FileNotFoundError):  # A lock file may be removed at any time.
        if path.is_file():
            with path.open("rb") as file:
                return file.read(MOST_BYTES).strip(b"\0 \r\n")
    return b""


def _is_link_or_its_copy(path: Path) -> bool:
    """Whether it is absent, a run's link, or a copy of one. Tools copy a link as a folder, or as its target's name."""
    if path.is_symlink():
        return folder.is_checkpoint_name(path.readlink().name)
    if path.is_dir():
        is_empty = not any(path.iterdir())
        return is_empty or is_saved(path) or (path / METADATA).exists() or path.name == folder.CYCLING_LINK
    return not (text := _head(path)) or b"AtomicDirectory_checkpoint_" in text[:4096]
