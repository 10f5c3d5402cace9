"""A checkpoint's weights as safetensors, with its settings as JSON."""

import base64
import filecmp
import shutil
import uuid
from pathlib import Path

from safetensors.torch import save

from arcring.checkpoint.reading import EXPORT_CONFIG, EXPORT_KIND, EXPORT_WEIGHTS, Checkpoint, is_export
from arcring.checkpoint.writing import write_file, write_manifest
from arcring.errors import ArcringError, UserError, is_wrong_path
from arcring.files import sync_path
from arcring.outputs import back_up_folder


def write_export(checkpoint: Checkpoint, folder: Path | str, averaged: bool | None = None) -> None:
    """Write `folder` whole or not at all. It may be new, empty, or an earlier export, which becomes a backup.

    By default it holds the weights that the run evaluates, so that it gives the run's answers.
    """
    if averaged is None:
        averaged = checkpoint.state.get("settings", {}).get("use_ema", True)
    folder = Path(folder).resolve()
    try:
        _check_replaceable(folder)
        partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            partial.mkdir(parents=True)
            _write(checkpoint, partial, averaged)
            _replace(folder, partial)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        kind = UserError if is_wrong_path(error) else ArcringError
        raise kind(f"cannot write {folder}: {error.strerror}. Choose another folder, or check its disk.") from error


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if folder.is_dir():
        ours = {EXPORT_CONFIG, EXPORT_WEIGHTS} if is_export(folder) else set()
        if {path.name for path in folder.iterdir()} <= ours:
            return
    raise UserError(f"{folder} exists and holds something other than an export. Choose a new or empty folder.")


def _write(checkpoint: Checkpoint, folder: Path, averaged: bool) -> None:
    weights = checkpoint.weights(averaged)
    if not weights:
        raise UserError(f"{checkpoint.path} holds no model weights. Name a checkpoint of a training run.")
    was_averaged = checkpoint.manifest.get("averaged", False)
    if was_averaged and not averaged:
        raise UserError(f"{checkpoint.path} holds only averaged weights. Export from the run's checkpoint.")
    averaged = was_averaged or (averaged and any(name.startswith("ema.") for name in checkpoint.shapes))
    state = {key: value for key, value in checkpoint.state.items() if key != "progress"}
    if averaged and "use_ema" in state.get("settings", {}):
        state["settings"] = state["settings"] | {"use_ema": True}
    write_manifest(
        folder / EXPORT_CONFIG,
        kind=EXPORT_KIND,
        step=checkpoint.step,
        epoch=checkpoint.epoch,
        averaged=averaged,
        state=state,
        trained_on=base64.b64encode(checkpoint.trained_on).decode(),
        files={EXPORT_WEIGHTS: write_file(folder / EXPORT_WEIGHTS, save(weights, metadata={"format": "pt"}))},
    )
    sync_path(folder)


def _replace(folder: Path, partial: Path) -> None:
    if is_export(folder):
        names = [path.name for path in partial.iterdir()]
        if filecmp.cmpfiles(folder, partial, names, shallow=False)[0] == names:
            return
        back_up_folder(folder)
    partial.rename(folder)
    sync_path(folder.parent)
