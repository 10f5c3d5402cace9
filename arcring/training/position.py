"""A run's progress, as its checkpoints store it."""

from dataclasses import dataclass, field, replace
from typing import Any

from arcring.optim.metrics import Metrics
from arcring.training.cadence import TimedLength


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    epoch: int = 0
    """The epoch of the last step, counted from 1."""
    ended_epoch: bool = False
    step_start: int = 0
    """The first episode of the next step."""
    cursor: int = 0
    """The next episode. Beyond `step_start` in the middle of an accumulation."""
    updates: int = 0
    """Steps that were not skipped."""
    bad_steps: int = 0
    lr: float = 0.0
    tokens: int = 0
    elapsed_s: float = 0.0
    step_totals: Metrics = field(default_factory=Metrics)
    epoch_totals: Metrics = field(default_factory=Metrics)
    best: dict[str, float] = field(default_factory=dict)
    """The best value so far of the metric that --keep-best names, under `SET/METRIC`."""
    best_on: str | None = None
    """The fingerprint of the tasks on which that was measured."""
    best_method: str | None = None
    """The checksum of the settings under which it was measured."""
    rewinds: list[str] = field(default_factory=list)
    """The values of --rewind that the run has acted on."""
    timed_length: TimedLength | None = None
    """Set while --train-minutes gives the run's length."""

    @property
    def is_inside_step(self) -> bool:
        """Whether gradients have been accumulated and not yet applied."""
        return self.cursor > self.step_start

    def rewound(self) -> "Position":
        """The position before the accumulation under way."""
        return replace(self, cursor=self.step_start, step_totals=Metrics())

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Position":
        nested: dict[str, Any] = {name: Metrics(**values[name]) for name in ("step_totals", "epoch_totals")}
        if timed := values.get("timed_length"):
            nested["timed_length"] = TimedLength(**timed)
        return cls(**values | nested)
