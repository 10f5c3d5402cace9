"""arcring export CHECKPOINT OUT"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch
import tyro

from arcring.checkpoint import CheckpointVanished, open_checkpoint, write_export
from arcring.checkpoint.reading import EXPORT_CONFIG, EXPORT_WEIGHTS
from arcring.config.request import only_named, parse_flags
from arcring.errors import UserError
from arcring.files import user_path
from arcring.outputs import is_same_path

_ATTEMPTS = 3  # A live run may prune the checkpoint that is being read.


@dataclass(frozen=True)
class Options:
    """Write a checkpoint's model as model.safetensors and config.json. Transformers loads a fine-tuned one."""

    paths: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="CHECKPOINT OUT")] = ()
    """A run folder, a checkpoint or an export; then the folder to write, which may be new, empty or an export."""
    checkpoint: Path | None = None
    """Another way to give CHECKPOINT."""
    out: Path | None = None
    """Another way to give OUT."""
    use_ema: bool = True
    """Use the averaged weights where they exist. Unless you name it, this is as the run had it."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The format of the weights. bfloat16 takes half the room, and may tip a close choice."""
    adapter: bool = False
    """For a run with --lora-rank: write PEFT's folder, in place of the model with the adapter merged."""
    pretrained: str | None = None
    """Where the run's pretrained model is, if it has moved."""


def main(argv: Sequence[str]) -> None:
    options = parse_flags(Options, "export", argv)
    paths = [path for path in (options.checkpoint, *options.paths, options.out) if path is not None]
    if len(paths) != 2:
        raise UserError("name one checkpoint and one folder to write: arcring export CHECKPOINT OUT.")
    source, out = map(user_path, paths)
    averaged = only_named(vars(options), argv).get("use_ema")
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            checkpoint = open_checkpoint(source)
            _refuse_overwriting(checkpoint.path, out)
            write_export(checkpoint, out, averaged, getattr(torch, options.dtype), options.adapter, options.pretrained)
            break
        except CheckpointVanished:
            if attempt == _ATTEMPTS:
                raise
    print(f"Exported step {checkpoint.step} of {checkpoint.path} to {out}.")


def _refuse_overwriting(source: Path, out: Path) -> None:
    """An export may replace an earlier one, but not the one that it is made from."""
    for name in (EXPORT_WEIGHTS, EXPORT_CONFIG):
        if (source / name).exists() and is_same_path(source / name, out / name):
            raise UserError(f"exporting to {out} would overwrite its input, {source / name}. Name a new folder.")
