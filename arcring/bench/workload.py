"""What every benchmark is given."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import nn

from arcring.config.request import Request
from arcring.config.settings import LaunchSettings, Settings, flag, require
from arcring.config.values import Values, build, flatten
from arcring.data.episodes import Episode
from arcring.errors import UserError
from arcring.models.family import Family, family_of
from arcring.optim.optimizer import Optimizer
from arcring.runtime.device import compute_dtype
from arcring.runtime.stopping import SIGNALS
from arcring.runtime.world import Topology, World
from arcring.training.setup import Setup, find_parent, prepare
from arcring.training.trainer import Trainer

Step = Callable[[], tuple[float, float]]
"""One optimizer step on a prepared batch. It returns the mean loss and the gradient's norm."""


@dataclass(frozen=True)
class CommonOptions:
    DEFAULTS: ClassVar[Values] = {}
    """Settings of `arcring train` that this benchmark changes, unless --config or their own flags are given."""

    ranks: int | None = None
    """Ranks to start where torchrun has not. The default is 2 on the CPU, and one for each GPU."""
    repeats: int = 5
    """Rounds to measure, after one to warm up."""
    json: bool = False
    """Print one JSON object."""

    def __post_init__(self) -> None:
        require(self, "ranks repeats", 1)


def refuse_flags_of_runs(launch: LaunchSettings) -> None:
    for name in ("eval_only", "checkpoint", "dry_run", "profile", "time_limit"):
        if getattr(launch, name):
            remedy = "Name trained weights with --init-from." if name == "checkpoint" else "Leave it out."
            raise UserError(f"{flag(name)} works only with `arcring train`. {remedy}")


def restore_signals() -> None:
    """A measurement has nothing to save, so a signal ends it at once."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def new_setup(request: Request, world: World) -> Setup:
    """Collective. The data and settings of a new run, whatever the run folder holds."""
    parent = world.on_main(lambda: find_parent(request, resuming=False))
    return world.on_all_unless_stopped(lambda: prepare(request, None, parent), None)


@dataclass(frozen=True)
class Workload:
    request: Request
    world: World
    rings: Topology

    @cached_property
    def topology(self) -> Topology:
        """With this model's cost of a token, as in a run."""
        return replace(self.rings, token_work=self.family.token_work)

    @cached_property
    def setup(self) -> Setup:
        return new_setup(self.request, self.world)

    @cached_property
    def settings(self) -> Settings:
        """Without dropout, whose masks would differ between variants."""
        settings = self.setup.record.settings
        return replace(settings, training=replace(settings.training, dropout=0.0))

    def changed(self, **changes: Any) -> "Workload":
        """The same data and ranks with other settings."""
        changed = replace(self)
        vars(changed).update(setup=self.setup, settings=build(flatten(self.settings) | changes))
        return changed

    @cached_property
    def family(self) -> Family:
        return family_of(self.settings)

    def lengths(self, episodes: list[Episode]) -> list[tuple[int, int]]:
        return [self.family.tokenizer.lengths(episode) for episode in episodes]

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.settings.speed.precision, self.world.device)

    def batches(self, count: int, size: int | None = None) -> list[list[Episode]]:
        """The first batches that training would see."""
        size = size or self.settings.training.batch_size
        return [self.setup.sampler.episodes(number * size, (number + 1) * size) for number in range(count)]

    def shorter_half(self, episodes: list[Episode]) -> list[Episode]:
        """A batch to warm up on, which costs little of the time."""
        return sorted(episodes, key=lambda each: sum(self.family.tokenizer.lengths(each)))[: -(-len(episodes) // 2)]

    def trainer(self, **changes: Any) -> Trainer:
        weights = self.setup.parent_weights() if self.setup.parent else None
        return Trainer(build(flatten(self.settings) | changes), self.world, self.topology, self._task_rows, weights)

    def plain_model(self, dtype: torch.dtype = torch.float32) -> nn.Module:
        """Unsharded, with the weights that `trainer` starts from."""
        settings = self.settings
        if self.setup.parent is not None and settings.model == self.setup.record.settings.model:
            return self.family.load(self._task_rows, dict(self.setup.parent_weights()), self.world.device, dtype)
        model = self.family.build(self._task_rows)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        return model.to(self.world.device)

    def reference_model(self) -> nn.Module:
        """As `plain_model`, for the baselines that pad their batches."""
        weights = None if self.setup.parent is None else dict(self.setup.parent_weights())
        return self.family.build_reference(self._task_rows, weights).to(self.world.device)

    def plain_optimizer(self, model: nn.Module) -> Optimizer:
        return Optimizer(model, self.settings.optim, World(self.world.device), self.settings.speed.precision)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.world.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    @property
    def _task_rows(self) -> int:
        return 1 + len(self.setup.record.task_keys)

    def describe(self) -> dict[str, Any]:
        device, settings = self.world.device, self.settings
        shape = {name: getattr(settings.model, name) for name in ("encoder_layers", "decoder_layers", "width")}
        return {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "torch": torch.__version__,
            "dtype": str(self.dtype).removeprefix("torch."),
            "ranks": self.world.size,
            "threads": torch.get_num_threads(),
            "ring_size": self.topology.ring_size,
            "layout": self.topology.layout,
            **(shape if settings.model.pretrained is None else {"pretrained": settings.model.pretrained}),
            "batch_size": settings.training.batch_size,
            "train_data": " ".join(settings.data.train_data),
        }


def trainer_step(trainer: Trainer, episodes: Sequence[Episode]) -> Step:
    micro = trainer.prepare(episodes)

    def step() -> tuple[float, float]:
        trainer.accumulate(micro, 0)
        metrics, grad_norm = trainer.update(trainer.settings.optim.lr)
        return metrics.loss / metrics.target_tokens, grad_norm

    return step


def option_changes(settings: Settings) -> dict[str, Values]:
    """Each option that trades speed for memory, as a change from `settings`."""
    offload = settings.launch.cpu_offload
    return {
        "--recompute feed-forward": {"recompute": "feed-forward"},
        "--recompute block": {"recompute": "block"},
        "--fsdp-unit-size 1": {"fsdp_unit_size": 1, "reshard_after_forward": True},
        "--fsdp-unit-size 1 --no-reshard-after-forward": {"fsdp_unit_size": 1, "reshard_after_forward": False},
        "--no-cpu-offload" if offload else "--cpu-offload": {"cpu_offload": not offload},
        "--optimizer-dtype bfloat16": {"optimizer_dtype": "bfloat16"},
    }
