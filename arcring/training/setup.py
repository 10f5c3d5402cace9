"""Where a launch starts, and the settings, data and position with which it begins a new run or resumes a saved one."""

import json
import logging
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from arcring.checkpoint import Checkpoint, Lease, folder, open_checkpoint, recover
from arcring.checkpoint.folder import CONFIG_FILE, configured_run_id, left_behind, run_id_of
from arcring.checkpoint.reading import Sharded, TransformersFolder
from arcring.checkpoint.record import RunRecord
from arcring.checkpoint.recovery import checkpoint_at, leave_behind
from arcring.config.plugins import require_plugins
from arcring.config.request import LENGTHS, Request
from arcring.config.settings import LaunchSettings, ModelSettings, Settings, flag
from arcring.config.values import GROUP_OF, Values, flatten, without_launch
from arcring.data.episodes import NULL_TASK_ROW
from arcring.data.sampler import Sampler
from arcring.errors import UserError
from arcring.files import user_path
from arcring.models.family import family_of
from arcring.optim.schedule import learning_rate
from arcring.tasks.splits import EvalSet, Splits, describe_corpus, with_absolute_sources
from arcring.telemetry.records import METRICS_FILE, log_event, read_status, truncate_metrics
from arcring.telemetry.trackers import require_trackers
from arcring.training.best import check_keep_best
from arcring.training.schedule import BatchSchedule, Position, timed_length, unused_rewind

logger = logging.getLogger(__name__)

# A class and a pretrained model may move, so `require_plugins` and `require_same_base` compare those. Loading the
# weights finds arguments that do not fit them.
MODEL_SETTINGS = tuple(
    name for name in vars(ModelSettings()) if name not in ("model_class", "model_args", "pretrained")
)


@dataclass(frozen=True)
class Start:
    """The newest checkpoint, the one that --rewind names, or none. Rank 0 decides."""

    checkpoint: Path | None
    """Verified. At step 0 under --rewind, only the run's settings come from it."""
    step: int
    rewinds: list[str] | None = None
    """If this launch goes back: all values of --rewind that the run has acted on, with this launch's."""

    @property
    def is_anew(self) -> bool:
        return self.checkpoint is None or (self.rewinds is not None and not self.step)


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
    has_finished: bool
    """Whether an earlier launch has left this one nothing to do."""

    def parent_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The --init-from weights. Known tasks keep their embeddings, and the others get the one for unknown tasks."""
        assert self.parent is not None
        rows = RunRecord.from_checkpoint(self.parent).task_rows
        taken = [NULL_TASK_ROW, *(rows.get(key, NULL_TASK_ROW) for key in self.record.task_keys)]
        settings = self.record.settings
        yield from family_of(settings).with_task_rows(self.parent.weights(settings.inference.use_ema), taken).items()


def run_folder(launch: LaunchSettings) -> Path:
    return user_path(launch.out_dir or os.environ.get("CHECKPOINT_ARTIFACT_PATH") or "checkpoints")


def results_folder(launch: LaunchSettings) -> Path:
    return user_path(launch.results_dir) if launch.results_dir else run_folder(launch) / "results"


def find_start(run_dir: Path, lease: Lease | None, rewind: int | str | None) -> Start:
    """Find the checkpoint to start from. This cleans up after a crash, but moves nothing else.

    Checkpoints record each value of --rewind, so that it takes effect only once. A restart before the next save
    repeats the rewind, which is harmless.
    """
    return _start(run_dir, recover(run_dir, lease), rewind)


def foresee_start(run_dir: Path, rewind: int | str | None) -> Start:
    """What `find_start` would find. It needs no lock, and changes nothing."""
    newest = open_checkpoint(run_dir) if any(run_dir.glob("AtomicDirectory_checkpoint_*")) else None
    return _start(run_dir, newest, rewind)


def _start(run_dir: Path, newest: Checkpoint | None, rewind: int | str | None) -> Start:
    plain = Start(newest.path, newest.step) if newest else Start(None, 0)
    if rewind is None:
        return plain
    step = int(str(rewind).partition(":")[0])
    used = newest.state.get("progress", {}).get("rewinds", []) if newest else []
    if str(rewind) in used:
        logger.info(
            "--rewind %s has been done, so the run resumes. --rewind %s goes back again.",
            *(rewind, unused_rewind(step, used)),
        )
        return plain
    if step:
        return Start(checkpoint_at(run_dir.resolve(), step).path, step, [*used, str(rewind)])
    if newest is None and run_dir.is_dir() and (earlier := left_behind(run_dir, configured_run_id(run_dir))):
        newest = Sharded(earlier)
    return Start(newest.path if newest else None, 0, [*used, str(rewind)])


def keep_aside(run_dir: Path, start: Start) -> None:
    """Move what this launch would replace to a new folder `earlier_N`. A plain resume only repeats lost steps."""
    run_dir, log = run_dir.resolve(), run_dir / METRICS_FILE
    destination, own = folder.next_earlier_folder(run_dir), configured_run_id(run_dir)
    if (run_dir / CONFIG_FILE).exists() and own is None:
        logger.warning("%s is damaged. It is kept as %s.", CONFIG_FILE, folder.set_aside(run_dir / CONFIG_FILE).name)
    if start.checkpoint is None and start.rewinds is None and log.exists() and log.stat().st_size:
        logger.warning("%s has logged steps but no checkpoint, so the run begins again at step 0", run_dir)
    is_other_run = start.checkpoint is None or own not in (None, run_id_of(start.checkpoint))
    if is_other_run or start.rewinds is not None:
        truncate_metrics(run_dir, 0 if is_other_run else start.step, keep_in=destination)
    if start.rewinds is not None:
        leave_behind(run_dir, None if start.is_anew else start.checkpoint, destination)
        log_event(run_dir, "rewind", start.step)
    if destination.exists():
        if own is not None:
            (destination / CONFIG_FILE).write_bytes((run_dir / CONFIG_FILE).read_bytes())
        logger.info("starting at step %d; the work that this replaces is kept in %s", start.step, destination)


def find_parent(request: Request, resuming: bool) -> Path | None:
    """The verified checkpoint that --init-from points to. One rank decides, since that run may still be saving."""
    named = request.launch.init_from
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
        settings = continued_settings(request, saved, stored, (*MODEL_SETTINGS, "model_args", "optimizer"))
        saved.require_same_base(settings, stored.path)
        if anew:
            parent = parent or _first_parent(saved)
        else:
            _refuse_other_parent(request.launch, saved)
            logger.info("resuming %s (preset %s) at step %d", stored.path, saved.config or "none", position.step)
        report_changes(saved.settings, settings)
    else:
        settings = _new_settings(request, parent)
    require_trackers(tensorboard=settings.logging.tensorboard, wandb_project=settings.logging.wandb_project)

    family = family_of(settings)
    splits = Splits.load(settings.data)
    corpus = splits.corpus(settings.model.max_side, None if saved is None else saved.excluded)
    if saved is None:
        keys = tuple(corpus.task_keys()) if settings.model.task_embedding else ()
        record = RunRecord(uuid.uuid4().hex[:12], settings, None, {}, corpus.fingerprint, corpus.excluded, keys)
        record = replace(record, base_fingerprint=family.base_fingerprint(), token_work=family.token_work)
    elif corpus.fingerprint != saved.data_fingerprint:
        raise _other_data(saved.settings, settings)
    else:
        record = replace(saved, settings=settings)
    record = replace(record, eval_fingerprints={each.name: each.tasks.fingerprint for each in splits.eval_sets})
    if parent is None:
        record = replace(record, trained_on=record.known_pairs(corpus))
    else:
        inherited = RunRecord.from_checkpoint(parent)
        record = replace(
            record,
            init_from=str(parent.path.resolve()),
            init_from_as_given=settings.launch.init_from or record.init_from_as_given,
            parent_run_id=inherited.run_id,
            trained_on=corpus.trained_on() | inherited.found_pairs,
        )
    if resumed is None and family.base_folder is not None:  # Its training pairs are known only if we exported it.
        before = RunRecord.from_checkpoint(TransformersFolder(family.base_folder)).found_pairs
        record = replace(record, trained_on=record.known_pairs(corpus) | before)
    if request.config is not None:
        record = replace(record, config=request.config, config_values=request.config_values)
    describe_corpus(corpus, settings.model.max_side)

    eval_sets = [each.subset(settings.evaluation.eval_max_tasks) for each in splits.eval_sets]
    check_keep_best(settings, eval_sets)
    if saved is not None and position.best_on is None and eval_sets:
        is_same = _has_same_first_set(saved, settings, splits.eval_sets)
        position.best_on = eval_sets[0].tasks.fingerprint if is_same else "unknown"
    sampler = Sampler(
        corpus, settings.model, settings.episodes, settings.training.seed, record.task_rows, family.tokenizer
    )
    if family.base_folder is not None:
        sampler.require_room(family.tokenizer)
    schedule = BatchSchedule(settings.training, len(corpus))
    total_steps = _settle_length(settings, position, schedule, sampler)
    has_finished = False
    if saved is not None and position.step >= total_steps:
        status = read_status(run_folder(settings.launch)) or {}
        has_finished = (status.get("state"), status.get("step")) == ("finished", position.step)
        _refuse_idle_changes(request, saved, record, has_finished, is_at_end=position.step == total_steps)
    if saved is not None:
        _warn_of_lifted_rate(saved.settings, settings, position, total_steps)
    return Setup(record, position, sampler, eval_sets, schedule, total_steps, resumed, parent, has_finished)


def _refuse_other_parent(launch: LaunchSettings, saved: RunRecord) -> None:
    """On a resume, --init-from must name what the run began from. That may since have been trained on, or deleted."""
    if launch.init_from is None:
        return
    if saved.init_from is not None:
        named, origin = user_path(launch.init_from), Path(saved.init_from)
        place = named.parent if named.name in folder.LINKS else named  # A link moves on to later checkpoints.
        is_same = launch.init_from == saved.init_from_as_given or place.resolve() in (origin, origin.parent)
        with suppress(UserError):
            if saved.parent_run_id not in (None, open_checkpoint(named, verify=False).state.get("run_id")):
                is_same = False
        if is_same:
            return
    began = "from random weights" if saved.init_from is None else f"from the weights that were in {saved.init_from}"
    raise UserError(
        f"--init-from {launch.init_from} cannot take effect, since {run_folder(launch)} holds a run that began "
        f"{began}. Give another --out-dir to begin a new run, or leave --init-from out to resume this one."
    )


def _refuse_idle_changes(
    request: Request, saved: RunRecord, record: RunRecord, has_finished: bool, is_at_end: bool
) -> None:
    """Refuse changes with no effect: to training settings if no step is left, and to any once the run has finished."""
    run_dir = run_folder(record.settings.launch)
    stored, now = (json.loads(json.dumps(without_launch(flatten(each.settings)))) for each in (saved, record))
    last = stored | _last_launch(run_dir, saved.run_id)
    changed = [
        name for name in stored if now[name] != last[name] and (name in request.flags or now[name] != stored[name])
    ]
    if saved.eval_fingerprints is not None and last["eval_data"] == stored["eval_data"]:
        changed = [name for name in changed if name != "eval_data"]  # Compare its content, not its path.
        changed += ["eval_data"] * (saved.eval_fingerprints != record.eval_fingerprints)
    honoured = {"train_data", "model_class", "pretrained"}  # Already checked: only their paths can have changed.
    if is_at_end or not has_finished:
        honoured.update(LENGTHS)
    if not has_finished:  # The last validation and evaluation are still to come.
        honoured |= {"batch_size", *(name for name in changed if GROUP_OF[name] not in ("training", "optim"))}
    if idle := [name for name in changed if name not in honoured]:
        causes = [
            f"{flag(name)} {_show(now[name])} "
            + ("(its tasks have changed)" if now[name] == last[name] else f"(it had {_show(last[name])})")
            for name in idle
        ]
        raise UserError(
            f"the run in {run_dir} has {'finished' if has_finished else 'no step left'}, so {', '.join(causes)} cannot "
            "take effect. Give another --out-dir to begin a new run, raise --steps, --epochs or --train-minutes to "
            "extend this one, or score it under other settings with --eval-only."
        )


def _last_launch(run_dir: Path, run_id: str) -> Values:
    """The last launch's settings, from config.json. If that launch made no step, no checkpoint has them."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads((run_dir / CONFIG_FILE).read_bytes())
        if config["run_id"] == run_id:
            return dict(config["settings"])
    return {}


def _first_parent(saved: RunRecord) -> Checkpoint | None:
    if saved.init_from is not None and not Path(saved.init_from).exists():
        raise UserError(f"the run began from {saved.init_from}, which is gone. Name its weights with --init-from.")
    return None if saved.init_from is None else open_checkpoint(saved.init_from)


def _has_same_first_set(saved: RunRecord, settings: Settings, whole_sets: list[EvalSet]) -> bool:
    """Whether the first evaluation set is unchanged. With no saved fingerprint, compare the inputs in `excluded`."""
    before, now, tasks = saved.settings.data, settings.data, whole_sets[0]
    inputs = [set(each.tasks.input_hashes[each.tasks.test_pairs].tolist()) for each in whole_sets]
    if len({len(tasks.subset(each.evaluation.eval_max_tasks).tasks) for each in (saved.settings, settings)}) > 1:
        return False
    if before.eval_data == now.eval_data or len(before.eval_data) == len(now.eval_data) == 1:
        return set().union(*inputs) == set(saved.excluded.inputs)
    return before.eval_data[:1] == now.eval_data[:1] and inputs[0] <= set(saved.excluded.inputs)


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
        inherited = (record := RunRecord.from_checkpoint(parent)).settings
        settings = request.fresh(vars(inherited.model))
        _refuse_changes(inherited, settings, MODEL_SETTINGS, parent)
        require_plugins(inherited, settings)
        record.require_same_base(settings, parent.path)
        logger.info("starting from the weights of %s, at its step %d", parent.path, parent.step)
    return replace(settings, data=with_absolute_sources(settings.data))


def _changes(saved: Settings, settings: Settings) -> Values:
    now = flatten(settings)
    return {name: (value, now[name]) for name, value in without_launch(flatten(saved)).items() if value != now[name]}


def _show(value: object) -> str:
    return (" ".join(value) or "nothing") if isinstance(value, tuple | list) else str(value)


def _refuse_changes(saved: Settings, settings: Settings, fixed: Iterable[str], checkpoint: Checkpoint) -> None:
    changes = _changes(saved, settings)
    refused = [
        f"{flag(name)} {_show(changes[name][0])}, not {_show(changes[name][1])}" for name in fixed if name in changes
    ]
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
