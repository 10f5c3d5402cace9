"""metrics.jsonl as a few hundred points for each curve."""

import math
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from arcring.telemetry.records import AXES, Record

MAX_POINTS = 400
_KINDS = ("train", "validation", "evaluation")
_PHASES = ("time_data", "time_forward", "time_backward", "time_optimizer")
_METRICS = (
    *("score", "model_score", "joint_score", "networks_score", "leaked_score"),
    *("loss", "top1", "solved", "lr", "grad_norm", "log_z_mean", "log_z_max", "weight_norm", "update_ratio"),
    *("tokens_per_s", "peak_share", *_PHASES, "gpu_use", "gpu_power_w"),
    *("memory_peak", "memory_allocated", "memory_reserved", "memory_fragmented", "memory_resident"),
)
_COLUMNS = (*AXES, *_METRICS, "examples")
_LOSS_TERM = "loss_"  # The prefix of a custom loss's named terms.


class Curves:
    """The metrics of a log, in a table for each kind and name of line."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.last: Record = {}
        """The newest `train` line."""
        self.evaluated: dict[str, Record] = {}
        """The newest `evaluation` line of each set."""
        self.skipped = 0
        series: dict[tuple[str, str], dict[str, array]] = {}
        position: Record = {}
        for record in records:
            # A line that lacks an axis takes it from the line before.
            position |= {axis: record[axis] for axis in AXES if axis in record}
            if record.get("kind") == "train":
                self.last = record
                self.skipped += record.get("skipped") is True
            if record.get("kind") == "evaluation":
                self.evaluated[str(record.get("name"))] = record
                record = record | _scores(record)
            if record.get("kind") in _KINDS:
                key = (record["kind"], str(record.get("name", "")))
                if key not in series:
                    series[key] = {name: array("d") for name in _COLUMNS}
                _append(series[key], record | position)
        self._tables = {key: _table(columns) for key, columns in series.items()}

    def thinned(self) -> list[Record]:
        return [{"kind": kind, "name": name, **_thin(table, kind)} for (kind, name), table in self._tables.items()]

    def position(self, step: int) -> dict[str, float]:
        """Where a step lies on each axis."""
        position: dict[str, float] = {"step": step}
        if table := self._tables.get(("train", "")):
            for axis in AXES[1:]:
                position[axis] = float(np.interp(step, np.r_[0, table["step"]], np.r_[0, table[axis]]))
        return position


def _scores(record: Record) -> Record:
    """An evaluation's scores as columns. With task networks, the joint score and the model's own get one each."""
    scores = {"leaked_score": (record.get("leaked") or {}).get("score")}
    if alone := record.get("by_solver"):
        scores |= {"score": None, "joint_score": record["score"]}
        scores |= {"model_score": alone["model"], "networks_score": alone["task_networks"]}
    return scores


def _append(columns: dict[str, array], record: Record) -> None:
    """Add a row, with NaN for what the line lacks. A loss term gets a column when it first appears."""
    for name in record.keys() - columns.keys():
        if name.startswith(_LOSS_TERM):
            columns[name] = array("d", [math.nan]) * len(columns["step"])
    for name, column in columns.items():
        value: Any = record.get(name)
        column.append(value if type(value) in (int, float) else math.nan)


def _table(columns: dict[str, array]) -> dict[str, np.ndarray]:
    table = {name: np.frombuffer(column) for name, column in columns.items()}
    # Counts and seconds depend on the logging interval, so they are shown as shares.
    seconds = np.nansum([table[phase] for phase in _PHASES], axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        table["solved"] = table["solved"] / table["examples"]
        table |= {phase: table[phase] / seconds for phase in _PHASES}
    return table


def _thin(table: dict[str, np.ndarray], kind: str) -> Record:
    """Means of neighbouring lines, with their lowest and highest so that no spike is lost.

    Nothing is rounded here: the page rounds each value once, when it shows it.
    """
    lines = len(table["step"])
    # Single batches are noisy, so their curves are smoothed sooner.
    points = min(lines, MAX_POINTS, max(80, lines // 10) if kind == "train" else lines)
    starts = np.linspace(0, lines, points, endpoint=False).astype(int)
    metrics = {}
    for name in (*_METRICS, *sorted(name for name in table if name.startswith(_LOSS_TERM))):
        values = np.where(np.isfinite(table[name]), table[name], np.nan)
        if np.isnan(values).all():
            continue
        metrics[name] = {"mean": _means(values, starts).tolist()}
        if lines > points:
            metrics[name]["low"] = np.fmin.reduceat(values, starts).tolist()
            metrics[name]["high"] = np.fmax.reduceat(values, starts).tolist()
    return {axis: _means(table[axis], starts).tolist() for axis in AXES} | {"metrics": metrics}


def _means(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    known = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        return np.add.reduceat(np.where(known, values, 0), starts) / np.add.reduceat(known.astype(int), starts)
