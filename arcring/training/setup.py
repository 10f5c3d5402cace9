"""The settings, data and position with which a launch begins a new run or resumes a saved one."""

import logging
import os
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from arcring.checkpoint import Checkpoint, open_checkpoint
from arcring.checkpoint.record import RunRecord
from arcring.config.plugins import require_plugins
from arcring.config.request import Request
from arcring.config.settings import LaunchSettings, Settings, flag
from arcring.config.values import GROUP_OF, Values, flatten, without_launch
from arcring.data.episodes import NULL_TASK_ROW
from arcring.data.sampler import Sampler
from arcring.errors import UserError
from arcring.files import user_path
from arcring.models.family import family_of
from arcring.optim.schedule import learning_rate
from arcring.tasks.splits import EvalSet, Splits, describe_corpus, with_absolute_sources
from arcring.telemetry.trackers import require_trackers
from arcring.training.best import check_keep_best
from arcring.training.cadence import timed_length
from arcring.training.position import Position
from arcring.training.schedule import BatchSchedule

logger = logging.getLogger(__name__)

# `require_plugins` compares the model classes, since a class may move to another module.
MODEL_SETTINGS = tuple(name for name, group in GROUP_OF.items() if group == "model" and name != "model_class")


@dataclass(frozen=True)
class Setup:
    record: RunRecord
    position: Position
    sampler: Sampler
    eval_sets: list[EvalSet]
    schedule: BatchSchedule
    total_steps: int
    """Provisional while a run with --train-minutes measures its pace."""
    resumed: Checkpoint | None
    parent: Checkpoint | None
    """Where a new run's weights come from."""

    def parent_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Tasks that the parent knew keep their embeddings. The others start from its null row."""
        assert self.parent is not None
        rows = RunRecord.from_checkpoint(self.parent).task_rows
        taken = [NULL_TASK_ROW, *(rows.get(key, NULL_TASK_ROW) for key in self.record.task_keys)]
        settings = self.record.settings
        yield from family_of(settings).with_task_rows(self.parent.weights(settings.inference.use_ema), taken).items()


def run_folder(launch: LaunchSettings) -> Path:
    return user_path(launch.out_dir or os.environ.get("CHECKPOINT_ARTIFACT_PATH") or "checkpoints")


def results_folder(launch: LaunchSettings) -> Path:
    return user_path(launch.results_dir) if launch.results_dir else run_folder(launch) / "results"


def find_parent(request: Request, resuming: bool) -> Path | None:
    """The verified checkpoint that --init-from means now. One rank decides, since that run may still be saving."""
    named = request.launch.init_from
    if named is not None and resuming:
        logger.warning("--init-from %s is not used, since the run folder has a checkpoint of its own", named)
    return None if named is None or resuming else open_checkpoint(user_path(named)).path


def prepare(request: Request, checkpoint: Path | None, init_from: Path | None, anew: bool = False) -> Setup:
    """Reads files, and neither writes nor communicates. Both paths have been verified.

    With `anew`, the run of `checkpoint` begins again from its first weights.
    """
    stored = None if checkpoint is None else open_checkpoint(checkpoint, verify=False)
    saved = None if stored is None else RunRecord.from_checkpoint(stored)
    resumed = None if anew else stored
    position = Position() if resumed is None else Position.from_json(resumed.state["progress"])
    parent = None if init_from is None else open_checkpoint(init_from, verify=False)
    if stored is not None and saved is not None:
        settings = continued_settings(request, saved, stored, (*MODEL_SETTINGS, "optimizer"))
        if anew:
            parent = parent or _first_parent(saved)
        else:
            logger.info("resuming %s (preset %s) at step %d", stored.path, saved.config or "none", position.step)
        report_changes(saved.settings, settings)
    else:
        settings = _new_settings(request, parent)
    require_trackers(tensorboard=settings.logging.tensorboard, wandb_project=settings.logging.wandb_project)

    splits = Splits.load(settings.data)
    corpus = splits.corpus(settings.model.max_side, None if saved is None else saved.excluded)
    origin = None if parent is None else str(parent.path.resolve())
    if saved is None:
        keys = tuple(corpus.task_keys()) if settings.model.task_embedding else ()
        record = RunRecord(uuid.uuid4().hex[:12], settings, None, {}, corpus.fingerprint, corpus.excluded, keys, origin)
    elif corpus.fingerprint != saved.data_fingerprint:
        raise _other_data(saved.settings, settings)
    else:
        record = replace(saved, settings=settings, init_from=origin or saved.init_from)
    if request.config is not None:
        record = replace(record, config=request.config, config_values=request.config_values)
    describe_corpus(corpus, settings.model.max_side)

    eval_sets = [each.subset(settings.evaluation.eval_max_tasks) for each in splits.eval_sets]
    check_keep_best(settings, eval_sets)
    if saved is not None and position.best_on is None and eval_sets:
        is_same = _has_same_first_set(saved, settings, splits.eval_sets)
        position.best_on = eval_sets[0].tasks.fingerprint if is_same else "unknown"
    sampler = Sampler(corpus, settings.model, settings.episodes, settings.training.seed, record.task_rows)
    schedule = BatchSchedule(settings.training, len(corpus))
    total_steps = _settle_length(settings, position, schedule, sampler)
    if saved is not None:
        _warn_of_lifted_rate(saved.settings, settings, position, total_steps)
    return Setup(record, position, sampler, eval_sets, schedule, total_steps, resumed, parent)


def _first_parent(saved: RunRecord) -> Checkpoint | None:
    if saved.init_from is not None and not Path(saved.init_from).exists():
        raise UserError(f"the run began from {saved.init_from}, which is gone. Name its weights with --init-from.")
    return None if saved.init_from is None else open_checkpoint(saved.init_from)


def _has_same_first_set(saved: RunRecord, settings: Settings, whole_sets: list[EvalSet]) -> bool:
    """For a checkpoint that has no fingerprint of it. A run does record its evaluation inputs, as `excluded`."""
    before, now, tasks = saved.settings.data, settings.data, whole_sets[0]
    inputs = [set(each.tasks.input_hashes[each.tasks.test_pairs].tolist()) for each in whole_sets]
    if len({len(tasks.subset(each.evaluation.eval_max_tasks).tasks) for each in (saved.settings, settings)}) > 1:
        return False
    if before.eval_data == now.eval_data or len(before.eval_data) == len(now.eval_data) == 1:
        return set().union(*inputs) == set(saved.excluded)
    return before.eval_data[:1] == now.eval_data[:1] and inputs[0] <= set(saved.excluded)


def _settle_length(run: Settings, position: Position, schedule: BatchSchedule, sampler: Sampler) -> int:
    """The run's number of steps. A length in minutes is also noted in `position`."""
    settings, saved, position.timed_length = run.training, position.timed_length, None
    if settings.steps is None and settings.train_minutes is not None:
        position.timed_length = timed_length(settings.train_minutes, saved, position.step, position.elapsed_s)
        return position.timed_length.steps
    tokens = sampler.mean_tokens(family_of(run).tokenizer) if settings.train_tokens else 0
    return schedule.total_steps(position.step, position.step_start, tokens)


def continued_settings(request: Request, saved: RunRecord, checkpoint: Checkpoint, fixed: Iterable[str]) -> Settings:
    """The saved settings with the command's changes. A change to one of `fixed` is refused."""
    settings = request.resumed(saved.settings, saved.config, saved.config_values)
    _refuse_changes(saved.settings, settings, fixed, checkpoint)
    require_plugins(saved.settings, settings)
    return replace(settings, data=with_absolute_sources(settings.data))


def report_changes(saved: Settings, settings: Settings) -> None:
    for name, (before, now) in _changes(saved, settings).items():
        logger.info("changed %s from %s to %s", flag(name), _show(before), _show(now))


def _new_settings(request: Request, parent: Checkpoint | None) -> Settings:
    if parent is None:
        settings = request.fresh()
        require_plugins(None, settings)
    else:
        inherited = RunRecord.from_checkpoint(parent).settings
        settings = request.fresh(vars(inherited.model))
        _refuse_changes(inherited, settings, MODEL_SETTINGS, parent)
        require_plugins(inherited, settings)
        logger.info("starting from the weights of %s, at its step %d", parent.path, parent.step)
    return replace(settings, data=with_absolute_sources(settings.data))


def _changes(saved: Settings, settings: Settings) -> Values:
    now = flatten(settings)
    return {name: (value, now[name]) for name, value in without_launch(flatten(saved)).items() if value != now[name]}


def _show(value: object) -> str:
    return (" ".join(value) or "nothing") if isinstance(value, tuple) else str(value)


def _refuse_changes(saved: Settings, settings: Settings, fixed: Iterable[str], checkpoint: Checkpoint) -> None:
    changes = _changes(saved, settings)
    refused = [f"{flag(name)} {changes[name][0]}, not {changes[name][1]}" for name in fixed if name in changes]
    if refused:
        raise UserError(
            f"{checkpoint.path} was trained with {'; '.join(refused)}. That cannot change. "
            "Leave the setting out, or begin a new run in another --out-dir."
        )


def _other_data(saved: Settings, settings: Settings) -> UserError:
    changes = [
        f"{flag(name)} was {_show(before)} and is {_show(now)}"
        for name, (before, now) in _changes(saved, settings).items()
        if GROUP_OF[name] == "data"
    ]
    sources = settings.data.train_data + (settings.data.eval_data if settings.data.train_on_eval_demos else ())
    cause = "; ".join(changes) or f"the tasks in --train-data {_show(sources)} have changed"
    return UserError(
        f"the training data differs from this run's: {cause}. "
        "Restore it, or begin a new run in another --out-dir, with --init-from to keep the weights."
    )


def _warn_of_lifted_rate(saved: Settings, settings: Settings, position: Position, total_steps: int) -> None:
    step = position.step + 1
    if saved.optim == settings.optim and settings.optim.warmup_steps < step <= total_steps:
        rate = learning_rate(settings.optim, step, total_steps, position.epoch - (not position.ended_epoch))
        if rate > position.lr > 0 and position.step > settings.optim.warmup_steps:
            logger.warning("the longer run lifts the decayed learning rate from %.3g to %.3g", position.lr, rate)
