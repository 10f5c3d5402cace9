"""`--keep-best`: whether a step is the best so far, among those that were measured in the same way."""

import json
import logging
import zlib
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from arcring.checkpoint import open_checkpoint
from arcring.checkpoint.folder import BEST, keep_best_aside
from arcring.checkpoint.record import RunRecord
from arcring.config.settings import InferenceSettings, Settings
from arcring.errors import ArcringError, UserError
from arcring.tasks.splits import EvalSet
from arcring.training.schedule import Cadence, Position

logger = logging.getLogger(__name__)

VALIDATION_METRICS = ("loss", "top1", "solved")


def check_keep_best(settings: Settings, eval_sets: list[EvalSet]) -> None:
    """Refuse --keep-best for a metric that the run would never measure."""
    metric, (_, validation, evaluation) = settings.saving.keep_best, Cadence.all_of(settings)
    if metric is None:
        return
    if not eval_sets or not eval_sets[0].tasks.has_solutions:
        raise UserError(f"--keep-best {metric} needs solutions in the first set of --eval-data.")
    if metric in VALIDATION_METRICS and not validation.is_on:
        raise UserError(f"--keep-best {metric} needs validation. Set --eval-freq or --eval-every-steps.")
    if metric not in VALIDATION_METRICS and not evaluation.is_on:
        raise UserError(f"--keep-best {metric} needs full evaluation. Set --test-epochs or --test-every-steps.")


def method(settings: Settings, kind: str) -> str:
    """A checksum of the settings that affect the result of a validation or an evaluation of given weights."""
    episodes, inference = settings.episodes, settings.inference
    if kind == "validation":
        values: dict[str, Any] = {"loss": settings.training.loss}
    else:
        # Settings at their defaults are left out, so that a later release's new setting changes no checksum.
        values = dict(asdict(replace(inference, generate_tokens=None)).items() - asdict(InferenceSettings()).items())
        values |= {name: getattr(episodes, name) for name in ("symmetries", "recolour_rate", "augment")}
    values["context_pairs"] = episodes.most_context_pairs
    values["use_ema"] = inference.use_ema and settings.optim.ema_decay > 0
    return f"{zlib.crc32(json.dumps(values, sort_keys=True).encode()):08x}"


def judge(
    settings: Settings,
    position: Position,
    eval_set: EvalSet,
    run_dir: Path,
    find_line: Callable[[str, str], dict[str, Any] | None],
) -> dict[str, Any]:
    """If this step is the best so far, the new values of the fields of `position`. Otherwise nothing."""
    metric, fingerprint = settings.saving.keep_best, eval_set.tasks.fingerprint
    assert metric is not None
    kind = "validation" if metric in VALIDATION_METRICS else "evaluation"
    line = find_line(kind, eval_set.name) or {}
    # An earlier launch may have logged this step for other tasks of the same name, or under other settings.
    if (line.get("fingerprint"), line.get("method")) != (fingerprint, method(settings, kind)):
        return {}
    value = line.get(metric)
    if metric == "score":  # Task networks are no part of a checkpoint, so the model's own score counts.
        value = (line.get("by_solver") or {"model": value})["model"]
        vote = InferenceSettings().model_vote_weight
        settings = replace(settings, inference=replace(settings.inference, task_networks=0, model_vote_weight=vote))
    if value is None:
        return {}
    now = (metric, fingerprint, method(settings, kind))
    for key, best in position.best.items():
        if (key.rpartition("/")[2], position.best_on, position.best_method or _stored_method(run_dir, kind)) != now:
            _keep_aside(run_dir, key, best)
        elif value >= best if metric == "loss" else value <= best:
            return {}
    return {"best": {f"{eval_set.name}/{metric}": value}, "best_on": fingerprint, "best_method": now[2]}


def _stored_method(run_dir: Path, kind: str) -> str | None:
    """Older releases stored no method, so it is derived from the settings in the best checkpoint."""
    try:
        return method(RunRecord.from_checkpoint(open_checkpoint(run_dir / BEST, verify=False)).settings, kind)
    except ArcringError:
        return None


def _keep_aside(run_dir: Path, key: str, value: float) -> None:
    if link := keep_best_aside(run_dir):
        logger.warning(
            "--keep-best begins anew, since its metric, the evaluation tasks or the settings that measure it have "
            "changed. The earlier best (%s %.4g) is kept as %s.",
            *(key, value, link),
        )
