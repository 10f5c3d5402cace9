"""A trained model's settings and weights, from a checkpoint or an export."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from arcring.checkpoint import Checkpoint, CheckpointVanished, open_checkpoint
from arcring.checkpoint.reading import TransformersFolder
from arcring.checkpoint.record import RunRecord
from arcring.config.plugins import PLUGIN_GROUPS, require_plugins
from arcring.config.settings import Settings, flag
from arcring.config.values import Values, build, flatten, overridden
from arcring.errors import UserError
from arcring.models.family import Family, family_of
from arcring.runtime.device import compute_dtype
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import World

logger = logging.getLogger(__name__)

RETRIES = 4


@dataclass(frozen=True)
class LoadedModel:
    settings: Settings
    weights: Mapping[str, Tensor]
    task_rows: Mapping[str, int]
    """Each known `Task.key`'s row of the task embedding."""
    device: torch.device
    record: RunRecord | None = None
    """The run record in the checkpoint that the weights were read from."""

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.settings.speed.precision, self.device)

    @cached_property
    def family(self) -> Family:
        return family_of(self.settings)

    @cached_property
    def model(self) -> nn.Module:
        return self.build(self.dtype)

    def build(self, dtype: torch.dtype) -> nn.Module:
        """An unsharded model in evaluation mode, with its own copy of the weights."""
        return self.family.load(1 + len(self.task_rows), self.weights, self.device, dtype).eval()


def read_checkpoint(
    path: Path | str,
    world: World,
    choose_settings: Callable[[RunRecord, Checkpoint], Settings],
    stop_signal: StopSignal | None = None,
) -> tuple[Checkpoint, RunRecord, LoadedModel]:
    """Collective. Only rank 0 reads files. Each rank chooses its own settings, which may not be picklable.

    If `path` is a `str`, it names a pretrained model, which is used without further training.
    """

    def find() -> Checkpoint:
        if isinstance(path, Path):
            return open_checkpoint(path)
        from arcring.models.pretrained.source import Source  # It needs an extra.

        found = TransformersFolder((source := Source(path)).folder)
        found.identity = source.fingerprint()  # A solve must not resume from the answers of other weights.
        return found

    def read() -> tuple[Checkpoint, RunRecord, LoadedModel]:
        checkpoint = world.on_main_unless_stopped(find, stop_signal)
        saved = RunRecord.from_checkpoint(checkpoint)
        settings = world.on_all(lambda: choose_settings(saved, checkpoint))
        world.on_all_unless_stopped(lambda: saved.require_same_base(settings, checkpoint.path), stop_signal)
        if checkpoint.manifest.get("averaged") and not settings.inference.use_ema:
            logger.warning("%s holds only averaged weights, so they are used in spite of --no-use-ema.", path)
        averaged = settings.inference.use_ema
        ours = world.on_all_unless_stopped(lambda: checkpoint.weights(averaged) if world.is_main else {}, stop_signal)
        weights = {name: world.on_main(partial(ours.__getitem__, name)) for name in world.on_main(lambda: list(ours))}
        return checkpoint, saved, LoadedModel(settings, weights, saved.task_rows, world.device, saved)

    for _ in range(RETRIES):
        try:
            return read()
        except CheckpointVanished:
            logger.info("the checkpoint was pruned while it was being read; taking the newest again")
    return read()


def read_ensemble(
    paths: Sequence[Path | str], world: World, changes: Values, adapts: bool, stop_signal: StopSignal | None = None
) -> list[tuple[Checkpoint, LoadedModel]]:
    """Collective. In an ensemble, --model-class, --loss and --augment apply only to members trained with that flag."""

    def choose(saved: RunRecord, _: Checkpoint) -> Settings:
        stock = [name for name in PLUGIN_GROUPS if len(paths) > 1 and flatten(saved.settings)[name] is None]
        stock += ["model_args"] * ("model_class" in stock)
        stock += ["pretrained"] * (len(paths) > 1 and saved.settings.model.pretrained is None)
        return solving_settings(saved.settings, {name: changes[name] for name in changes if name not in stock}, adapts)

    members = []
    for path in paths:
        try:
            checkpoint, _, loaded = read_checkpoint(path, world, choose, stop_signal)
            world.on_all_unless_stopped(partial(getattr, loaded, "model"), stop_signal)  # Raises if the weights differ.
        except UserError as error:
            if len(paths) == 1:
                raise
            raise UserError(f"{path} cannot join the ensemble: {error}") from None
        members.append((checkpoint, loaded))
    for name in PLUGIN_GROUPS:
        if changes.get(name) and not any(flatten(loaded.settings)[name] for _, loaded in members):
            raise UserError(f"no member of the ensemble was trained with a {flag(name)}. Leave it out.")
    return members


def solving_settings(saved: Settings, changes: Values, adapts: bool = False) -> Settings:
    """The run's settings with `changes`, which must name again any code of the user's that solving needs."""
    settings = build(overridden(flatten(saved), changes))
    require_plugins(saved, settings, ["model_class", "augment", *["loss"] * adapts])
    return settings
