"""Measuring a model on the evaluation sets, in a run or with `--eval-only`, and the results that this leaves."""

import json
import logging
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from arcring.checkpoint.folder import BEST, LATEST
from arcring.checkpoint.record import RunRecord
from arcring.checkpoint.recovery import own_manifests
from arcring.config.request import Request
from arcring.config.settings import LaunchSettings, Settings
from arcring.data.episodes import fits
from arcring.errors import UserError
from arcring.files import user_path
from arcring.inference.loading import LoadedModel, read_checkpoint
from arcring.inference.runner import Runner
from arcring.inference.scores import CANNOT_TELL, log_scores, score_answers
from arcring.outputs import write_outputs
from arcring.runtime.stopping import Reason, Stopped, StopSignal
from arcring.runtime.world import Topology, World
from arcring.tasks.corpus import Corpus
from arcring.tasks.overlap import leaks_by_id
from arcring.tasks.splits import EvalSet, Splits
from arcring.tasks.submission import submission_text
from arcring.telemetry.console import phase
from arcring.telemetry.records import METRICS_FILE, iterate_records, result_endings
from arcring.training.preflight import require_vacant_results
from arcring.training.setup import MODEL_SETTINGS, Setup, continued_settings, report_changes, results_folder, run_folder
from arcring.training.validation import validate, validation_episodes

logger = logging.getLogger(__name__)

FORMAT = 1
SUBMISSION, SCORES, PROTOCOL = "submission.json", "scores.json", "protocol.json"
RUN_JOURNAL, EVAL_ONLY_JOURNAL = ".partial", ".eval-only"

Scores = dict[str, dict[str, Any]]  # The content of each set's scores.json, by the set's name.


class Evaluator:
    """Every rank builds one and calls it at the same points."""

    def __init__(
        self,
        record: RunRecord,
        sets: list[EvalSet],
        corpus: Corpus | None,
        world: World,
        topology: Topology,
        stop_signal: StopSignal,
    ) -> None:
        """`corpus` is the run's own training data, where that has been found."""
        self.record, self.settings, self.sets = record, record.settings, sets
        self.world, self.topology, self.stop_signal = world, topology, stop_signal
        self.results_dir = results_folder(self.settings.launch)
        self.written: Scores = {}
        """On rank 0, the newest scores that this evaluator has written."""
        self._about = world.on_all(lambda: {each.name: self._describe(each, corpus) for each in sets if world.is_main})
        self._leaked = world.on_main(lambda: {name: set(about["leaked_ids"]) for name, about in self._about.items()})

    def measure(
        self,
        weights: Mapping[str, Tensor],
        averaged: bool,
        step: int,
        wanted: Sequence[tuple[str, str]],
        log: Callable[..., None],
    ) -> None:
        """Do each of `wanted`, a kind (validation or evaluation) and a set's name, and give its metrics to `log`."""
        settings, is_eval_only, finished = self.settings, self.settings.launch.eval_only, []
        loaded = LoadedModel(settings, weights, self.record.task_rows, self.world.device)
        validates = bool(settings.evaluation.eval_freq or settings.evaluation.eval_every_steps)
        for each in self.sets:
            validation = None
            if ("validation", each.name) in wanted or (("evaluation", each.name) in wanted and validates):
                validation = self._validate(loaded, each, step)
            if validation is not None and ("validation", each.name) in wanted:
                log("validation", name=each.name, **validation)
            if ("evaluation", each.name) in wanted:
                journal = self.results_dir / each.name / (EVAL_ONLY_JOURNAL if is_eval_only else RUN_JOURNAL)
                runner = self._run(loaded, each, journal)
                scores = self.world.on_main(partial(self._publish, each, runner, step, averaged, validation))
                log("evaluation", name=each.name, **scores, cuda_graphs=runner.captures)
                finished.append(runner)
                # A run logs each finished evaluation and never returns to earlier weights, so its journals can go now.
                # --eval-only has no log, so it keeps every set's journal until the last set is done.
                while finished and (not is_eval_only or each is self.sets[-1]):
                    self.world.on_main(partial(finished.pop().forget, also_other_weights=not is_eval_only))

    def _validate(self, loaded: LoadedModel, eval_set: EvalSet, step: int) -> dict[str, float] | None:
        leaked = self._leaked.get(eval_set.name, ())
        tasks = eval_set.tasks.select([row for row, task in enumerate(eval_set.tasks.ids) if task not in leaked])
        episodes = validation_episodes(tasks, self.settings, self.record.task_rows)
        if not episodes:
            return None
        metrics = validate(loaded, episodes, self.world, self.topology, self.stop_signal).as_logged()
        logger.info(
            "validation of %s at step %d: loss %.4f, top-1 %.4f, %d of %d examples solved when teacher-forced",
            *(eval_set.name, step, metrics["loss"], metrics["top1"], metrics["solved"], metrics["examples"]),
        )
        return metrics

    def _run(self, loaded: LoadedModel, eval_set: EvalSet, journal: Path) -> Runner:
        weights_id = self.world.on_main(partial(_weights_id, loaded))
        runner = Runner([loaded], eval_set.tasks, self.world, None, self.stop_signal, journal, weights_id)
        runner.run(name=f"evaluate {eval_set.name}", unit="answer")
        return runner

    def _publish(
        self, eval_set: EvalSet, runner: Runner, step: int, averaged: bool, validation: dict[str, float] | None
    ) -> dict[str, Any]:
        folder, answers, about = self.results_dir / eval_set.name, runner.answers(), self._about[eval_set.name]
        scores = score_answers(answers, eval_set.tasks, about["leaked_ids"])
        submission = submission_text(answers.submission)
        summary = about | {"step": step, "submission_crc32": zlib.crc32(submission.encode())} | scores
        summary["protocol"] = about["protocol"] | {"weights": "ema" if averaged else "raw"}
        if scores and validation:
            summary["validation"] = validation
        files: dict[Path, str | None] = {
            folder / SUBMISSION: submission,
            folder / SCORES: None,
            folder / PROTOCOL: None,
        }
        files[folder / (SCORES if scores else PROTOCOL)] = json.dumps(summary, indent=2) + "\n"
        write_outputs(files, unfinished=[] if summary["eval_only"] else _earlier_results(folder, summary))
        if scores:
            self.written[eval_set.name] = summary
            log_scores(scores, f"evaluation of {eval_set.name} at step {step}: ")
        else:
            logger.info("%s has no solutions; its answers are in %s", eval_set.name, folder / SUBMISSION)
        return scores

    def _describe(self, eval_set: EvalSet, corpus: Corpus | None) -> dict[str, Any]:
        """The part of a set's results that is the same at every step."""
        name, tasks, pretrained = eval_set.name, eval_set.tasks, self.settings.model.pretrained
        max_side, inference = self.settings.model.max_side, self.settings.inference
        if too_large := sum(not fits(pair, max_side) for task in tasks for pair in task.tests):
            logger.warning(
                "%s: %d test pairs have a grid over --max-side %d and count as unsolved", name, too_large, max_side
            )
        trained_on = self.record.known_pairs(corpus)
        seen, can_tell = trained_on.exposure(tasks), trained_on.can_tell(tasks)
        if not can_tell:
            logger.warning("%s: %s", name, CANNOT_TELL)
        if seen.leaked_ids:
            logger.warning(
                "%s: the training data holds a test of %d of its %d tasks. They count under `leaked`, not in `score`.",
                *(name, len(seen.leaked_ids), len(tasks)),
            )
        by_id = {task for part in (corpus.parts if corpus else ()) for task in leaks_by_id(tasks, part.tasks)}
        return {
            "format": FORMAT,
            "name": name,
            "source": eval_set.source,
            "fingerprint": tasks.fingerprint,
            "run_id": self.record.run_id,
            "eval_only": self.settings.launch.eval_only,
            "leaked_ids": seen.leaked_ids,
            "protocol": {
                "demonstrations_trained_on": seen.tasks_with_demos if trained_on.is_complete else None,
                "test_inputs_trained_on": seen.test_inputs if can_tell else None,
                **({"ids_trained_on": len(by_id)} if by_id else {}),
                "initialised_from": self.record.init_from,
                **({"pretrained": pretrained, "pretraining_data": "unknown"} if pretrained else {}),
                "views": inference.views,
                **({"search_threshold": inference.search_threshold} if inference.search_threshold else {}),
                "rescore_views": inference.rescore_views,
                "task_networks": inference.task_networks,
                "adaptation_steps": 0,
                "too_large": too_large,
            },
        }


def _weights_id(loaded: LoadedModel) -> str:
    """A checksum and not the step, since a step that is repeated on another topology gives slightly other weights."""
    checksum = 0
    for _, weight in sorted(loaded.weights.items()):
        checksum = zlib.crc32(weight.detach().to("cpu", torch.float32).contiguous().numpy().data, checksum)
    return f"{checksum:08x}-{loaded.settings.speed.precision}"


def _read_summary(path: Path) -> dict[str, Any]:
    """Nothing for a file that is absent, damaged or another program's."""
    with suppress(OSError, ValueError):
        if path.is_file() and isinstance(summary := json.loads(path.read_bytes()), dict):
            return summary
    return {}


def _is_runs_own(summary: Mapping[str, Any], run_id: str, fingerprint: str, step: int) -> bool:
    """Whether this run wrote `summary` for these tasks, and not at a later step that --rewind has since undone."""
    is_same_work = [summary.get(key) for key in ("run_id", "eval_only", "fingerprint")] == [run_id, False, fingerprint]
    return is_same_work and summary["step"] <= step


def _earlier_results(folder: Path, summary: Mapping[str, Any]) -> list[Path]:
    """The files of the run's earlier evaluation of the same tasks. Older releases' results do not name their run."""
    for path in (folder / SCORES, folder / PROTOCOL):
        earlier, submission = _read_summary(path), folder / SUBMISSION
        if _is_runs_own(earlier, summary["run_id"], summary["fingerprint"], summary["step"]):
            is_intact = submission.is_file() and zlib.crc32(submission.read_bytes()) == earlier.get("submission_crc32")
            return [path, submission] if is_intact else [path]
    return []


def own_scores(setup: Setup) -> Scores:
    """The run's newest scores for each of this launch's sets. They may be in a backup, as after --eval-only."""
    record, step, scores = setup.record, setup.position.step, {}
    for each in setup.eval_sets:
        folder, fingerprint = results_folder(record.settings.launch) / each.name, each.tasks.fingerprint
        for summary in (_read_summary(folder / f"{SCORES}{ending}") for ending in result_endings(folder)):
            if _is_runs_own(summary, record.run_id, fingerprint, step) or _was_logged(summary, record, fingerprint):
                scores[each.name] = summary
                if "run_id" not in summary and (leaked := record.found_pairs.exposure(each.tasks).leaked_ids):
                    logger.warning(
                        "%s: an older release wrote this score, which counts %d leaked tasks. --eval-only scores "
                        "them apart.",
                        *(each.name, len(leaked)),
                    )
                break
    return scores


def _was_logged(summary: Mapping[str, Any], record: RunRecord, fingerprint: str) -> bool:
    """An older release's scores are the run's own if its log has them."""
    log = run_folder(record.settings.launch) / METRICS_FILE
    if "run_id" in summary or "score" not in summary or not log.is_file():
        return False
    return any(
        all(line.get(key) == summary.get(key) for key in ("name", "step", "score", "tasks"))
        and line.get("fingerprint", fingerprint) == fingerprint
        for line in iterate_records(log)
    )


def evaluate_checkpoint(
    request: Request, world: World, topology: Topology, stop_signal: StopSignal
) -> tuple[Reason, int, Scores]:
    """`--eval-only`. It takes no lock and writes only results, so it is safe beside a live run.

    Returns what stopped the work or `Reason.NONE`, the checkpoint's step, and the scores of the sets that are done.
    """
    launch, step, evaluator = request.launch, 0, None
    try:
        with phase("load the checkpoint"):
            path = world.on_main(lambda: _named_checkpoint(launch))
            choose_settings = partial(continued_settings, request, fixed=MODEL_SETTINGS)
            checkpoint, saved, loaded = read_checkpoint(path, world, choose_settings, stop_signal)
        settings, step = loaded.settings, checkpoint.step
        logger.info("evaluating %s (preset %s) at step %d", checkpoint.path, saved.config or "none", step)
        if launch.rewind is not None:
            logger.warning(
                "--eval-only changes no run, so --rewind %s is not used. Name a step with --checkpoint.", launch.rewind
            )
        report_changes(saved.settings, settings)
        with phase("load the data"):
            sets, corpus, record = world.on_all_unless_stopped(
                lambda: _load_data(saved, settings, world.is_main), stop_signal
            )
        world.on_main(lambda: require_vacant_results(settings, sets, run_folder(launch)))
        evaluator = Evaluator(record, sets, corpus, world, topology, stop_signal)
        logger.info("the results go to %s", evaluator.results_dir)
        has_average = settings.inference.use_ema and any(name.startswith("ema.") for name in checkpoint.shapes)
        wanted = [(kind, each.name) for each in sets for kind in ("validation", "evaluation")]
        averaged = checkpoint.manifest.get("averaged", False) or has_average
        evaluator.measure(loaded.weights, averaged, step, wanted, lambda kind, **metrics: None)
        reason = Reason.NONE
    except Stopped as stop:
        reason = stop.reason
        kept = "keeps the answers generated so far, but validates from the start" if evaluator else "starts again"
        logger.info("%s by %s; the same command %s", reason.state, reason, kept)
    return reason, step, world.on_main(lambda: evaluator.written if evaluator else {})


def _named_checkpoint(launch: LaunchSettings) -> Path:
    """A step, `best` or `latest` means that checkpoint of the run folder if it has one. `./best` is always a path."""
    run_dir, name = run_folder(launch), str(launch.checkpoint)
    if launch.checkpoint is None:
        return run_dir
    if name not in (BEST, LATEST) and not name.isdecimal():
        return user_path(name)
    if not name.isdecimal() and (run_dir / name).is_dir():
        return run_dir / name
    manifests = list(own_manifests(run_dir)) if run_dir.is_dir() else []
    for path, manifest in manifests:
        if name.isdecimal() and manifest["step"] == int(name):
            return path
    if Path(name).exists():
        return Path(name)
    steps = ", ".join(str(manifest["step"]) for _, manifest in manifests[:10])
    raise UserError(
        f"--checkpoint {name}: {run_dir} has no such checkpoint. "
        + ("Only --keep-best keeps a best one. " if name == BEST else "")
        + (f"Give a step that it has, such as {steps}." if steps else "Name the run's folder with --out-dir.")
    )


def _load_data(saved: RunRecord, settings: Settings, is_main: bool) -> tuple[list[EvalSet], Corpus | None, RunRecord]:
    """The evaluation sets, the training data if rank 0 finds it, and `saved` with new `settings` and `trained_on`."""
    data = settings.data if settings.data.holdout else replace(settings.data, train_data=())
    sets = [each.subset(settings.evaluation.eval_max_tasks) for each in Splits.load(data).eval_sets]
    if not sets:
        raise UserError("there is nothing to evaluate. Give --eval-data, such as arc1:eval or a folder of tasks.")
    corpus = saved.find_corpus(settings.data) if is_main else None
    return sets, corpus, replace(saved, settings=settings, trained_on=saved.known_pairs(corpus))
