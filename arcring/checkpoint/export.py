"""A checkpoint's weights as safetensors with its settings as JSON, or a folder for Transformers."""

import base64
import filecmp
import json
import shutil
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save

from arcring.checkpoint.reading import (
    EXPORT_CONFIG,
    EXPORT_KIND,
    EXPORT_WEIGHTS,
    TRANSFORMERS_RECORD,
    Checkpoint,
    is_export,
)
from arcring.checkpoint.record import RunRecord
from arcring.checkpoint.writing import write_file, write_manifest
from arcring.errors import ArcringError, UserError, is_wrong_path
from arcring.files import sync_path
from arcring.outputs import back_up_folder


def write_export(
    checkpoint: Checkpoint,
    folder: Path | str,
    averaged: bool | None = None,
    dtype: torch.dtype = torch.float32,
    adapter: bool = False,
    pretrained: str | None = None,
) -> None:
    """Write `folder` whole or not at all. It may be new, empty, or an earlier export, which becomes a backup.

    By default it holds the weights that the run evaluates, so that it gives the run's answers. `pretrained` says where
    its pretrained model is now.
    """
    if averaged is None:
        averaged = checkpoint.state.get("settings", {}).get("use_ema", True)
    folder = Path(folder).resolve()
    try:
        _check_replaceable(folder)
        partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            partial.mkdir(parents=True)
            _write(checkpoint, partial, averaged, dtype, adapter, pretrained)
            _replace(folder, partial)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        kind = UserError if is_wrong_path(error) else ArcringError
        raise kind(f"cannot write {folder}: {error.strerror}. Choose another folder, or check its disk.") from error


def _exported(folder: Path) -> set[str]:
    """The files that an earlier export has left there."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return {TRANSFORMERS_RECORD, *json.loads((folder / TRANSFORMERS_RECORD).read_bytes())["written"]}
    return {EXPORT_CONFIG, EXPORT_WEIGHTS} if is_export(folder) else set()


def _check_replaceable(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and {path.name for path in folder.iterdir()} <= _exported(folder)):
        raise UserError(f"{folder} exists and holds something other than an export. Choose a new or empty folder.")


def _write(
    checkpoint: Checkpoint, folder: Path, averaged: bool, dtype: torch.dtype, adapter: bool, pretrained: str | None
) -> None:
    weights, is_pretrained = checkpoint.weights(averaged), checkpoint.state.get("settings", {}).get("pretrained")
    if (adapter or pretrained) and not is_pretrained:
        raise UserError(f"--adapter and --pretrained are for a fine-tuned model, which {checkpoint.path} is not.")
    if not (weights or is_pretrained):
        raise UserError(f"{checkpoint.path} holds no model weights. Name a checkpoint of a training run.")
    was_averaged = checkpoint.manifest.get("averaged", False)
    if was_averaged and not averaged:
        raise UserError(f"{checkpoint.path} holds only averaged weights. Export from the run's checkpoint.")
    averaged = was_averaged or (averaged and any(name.startswith("ema.") for name in checkpoint.shapes))
    state = {key: value for key, value in checkpoint.state.items() if key != "progress"}
    if averaged and "use_ema" in state.get("settings", {}):
        state["settings"] = state["settings"] | {"use_ema": True}
    about = {"kind": EXPORT_KIND, "step": checkpoint.step, "epoch": checkpoint.epoch, "averaged": averaged}
    about |= {"state": state, "trained_on": base64.b64encode(checkpoint.trained_on).decode()}
    if is_pretrained:
        from arcring.models.pretrained.export import save_model  # It needs an extra.

        record = RunRecord.from_checkpoint(checkpoint)
        settings = replace(
            record.settings, model=replace(record.settings.model, pretrained=pretrained or is_pretrained)
        )
        record.require_same_base(settings, checkpoint.path)
        save_model(settings, weights, folder, dtype, adapter)
        for path in (written := sorted(folder.iterdir())):
            sync_path(path)
        write_manifest(folder / TRANSFORMERS_RECORD, **about, files={}, written=[path.name for path in written])
    else:
        weights = {name: each.to(dtype) if each.dtype == torch.float32 else each for name, each in weights.items()}
        entry = write_file(folder / EXPORT_WEIGHTS, save(weights, metadata={"format": "pt"}))
        write_manifest(folder / EXPORT_CONFIG, **about, files={EXPORT_WEIGHTS: entry})
    sync_path(folder)


def _replace(folder: Path, partial: Path) -> None:
    if _exported(folder):
        names = [path.name for path in partial.iterdir()]
        if filecmp.cmpfiles(folder, partial, names, shallow=False)[0] == names:
            return
        back_up_folder(folder)
    partial.rename(folder)
    sync_path(folder.parent)
