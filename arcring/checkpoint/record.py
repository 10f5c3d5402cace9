"""What a checkpoint records of its run: the settings, the training data and the known tasks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from arcring.checkpoint.reading import Checkpoint
from arcring.config.plugins import as_recorded
from arcring.config.settings import Settings
from arcring.config.values import Values, build, check_values, flatten, without_launch
from arcring.data import sampler
from arcring.errors import UserError

FORMAT = 1


@dataclass(frozen=True)
class RunRecord:
    """All of a run's state that does not change from step to step."""

    run_id: str
    settings: Settings
    config: str | None
    config_values: Values
    data_fingerprint: str
    excluded: tuple[int, ...]
    """The hashes of the inputs that this run never trains on."""
    task_keys: tuple[str, ...]
    """The tasks that have a row of the task embedding, after the null row."""
    init_from: str | None = None

    @cached_property
    def task_rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.task_keys, 1)}

    @cached_property
    def _as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "sampler": sampler.VERSION,
            "run_id": self.run_id,
            "settings": without_launch(flatten(self.settings)),
            "config": self.config,
            "config_values": without_launch(self.config_values),
            "data_fingerprint": self.data_fingerprint,
            "excluded": [f"{value:016x}" for value in self.excluded],
            "task_keys": self.task_keys,
            "init_from": self.init_from,
        }

    def state(self, progress: dict[str, Any]) -> dict[str, Any]:
        return self._as_json | {"progress": progress}

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "RunRecord":
        state, origin = checkpoint.state, str(checkpoint.path)
        if "settings" not in state:
            raise UserError(f"{origin} holds no settings of a run. Give a checkpoint that `arcring train` wrote.")
        if state["format"] > FORMAT or state["sampler"] > sampler.VERSION:
            raise UserError(f"{origin} has a newer format than this arcring reads. Upgrade arcring.")
        return cls(
            state["run_id"],
            build(as_recorded(check_values(state["settings"].items(), origin))),
            state["config"],
            as_recorded(check_values(state["config_values"].items(), origin)),
            state["data_fingerprint"],
            tuple(int(value, 16) for value in state["excluded"]),
            tuple(state["task_keys"]),
            state["init_from"],
        )
