"""Measuring a model on the evaluation sets, and writing the results."""

import logging
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from arcring.checkpoint.record import RunRecord
from arcring.data.episodes import fits
from arcring.files import write_json
from arcring.inference.journal import digest
from arcring.inference.loading import LoadedModel
from arcring.inference.results import EVAL_ONLY_JOURNAL, RUN_JOURNAL, replacing_results
from arcring.inference.runner import Runner
from arcring.inference.scores import log_scores, score_answers
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import Topology, World
from arcring.tasks.corpus import Corpus
from arcring.tasks.splits import EvalSet
from arcring.tasks.submission import write_submission
from arcring.training.setup import results_folder
from arcring.training.validation import validate, validation_episodes

logger = logging.getLogger(__name__)

FORMAT = 1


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
        """`corpus` is what the model was trained on, where that is known."""
        self.record, self.settings, self.sets = record, record.settings, sets
        self.world, self.topology, self.stop_signal = world, topology, stop_signal
        self.results_dir = results_folder(self.settings.launch)
        self._protocols = {each.name: self._protocol(each, corpus) for each in sets}

    def measure(
        self,
        weights: Mapping[str, Tensor],
        averaged: bool,
        step: int,
        wanted: Sequence[tuple[str, str]],
        log: Callable[..., None],
    ) -> None:
        """Do each of `wanted`, a kind (validation or evaluation) and a set's name, and give its metrics to `log`."""
        settings = self.settings
        loaded = LoadedModel(settings, weights, self.record.task_rows, self.world.device)
        validates = bool(settings.evaluation.eval_freq or settings.evaluation.eval_every_steps)
        for each in self.sets:
            validation = None
            if ("validation", each.name) in wanted or (("evaluation", each.name) in wanted and validates):
                validation = self._validate(loaded, each, step)
            if validation is not None and ("validation", each.name) in wanted:
                log("validation", name=each.name, **validation)
            if ("evaluation", each.name) in wanted:
                journal = (
                    self.results_dir / each.name / (EVAL_ONLY_JOURNAL if settings.launch.eval_only else RUN_JOURNAL)
                )
                runner = self._run(loaded, each, journal)
                scores = self.world.on_main(partial(self._publish, each, runner, step, averaged, validation))
                log("evaluation", name=each.name, **scores, cuda_graphs=runner.captures)
                # A run never comes back to weights that it has left.
                self.world.on_main(partial(runner.forget, also_other_weights=not settings.launch.eval_only))

    def _validate(self, loaded: LoadedModel, eval_set: EvalSet, step: int) -> dict[str, float] | None:
        episodes = validation_episodes(eval_set.tasks, self.settings, self.record.task_rows)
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
        settings, tasks = self.settings, eval_set.tasks
        series: list[object] = [self.record.run_id, tasks.fingerprint]
        if settings.launch.eval_only:
            series += [settings.launch.checkpoint, settings.speed.precision]
            series += [asdict(settings.inference), asdict(settings.episodes)]
        own_set = None if settings.launch.eval_only else (eval_set.source, set(tasks.ids))
        work = digest([runner.work, tasks.fingerprint])  # The runner never sees the solutions.
        with replacing_results(self.results_dir / eval_set.name, digest(series), work, own_set):
            return self._write(eval_set, runner, step, averaged, validation)

    def _write(
        self, eval_set: EvalSet, runner: Runner, step: int, averaged: bool, validation: dict[str, float] | None
    ) -> dict[str, Any]:
        folder, tasks, answers = self.results_dir / eval_set.name, eval_set.tasks, runner.answers()
        protocol = self._protocols[eval_set.name] | {"weights": "ema" if averaged else "raw"}
        leaked: list[str] = []
        about = {"format": FORMAT, "name": eval_set.name, "step": step, "source": eval_set.source, "protocol": protocol}
        about |= {"run_id": self.record.run_id, "eval_only": self.settings.launch.eval_only, "leaked_ids": leaked}
        write_submission(folder / "submission.json", answers.submission)
        if not (scores := score_answers(answers, tasks, leaked)):
            write_json(folder / "protocol.json", about)
            (folder / "scores.json").unlink(missing_ok=True)
            logger.info("%s has no solutions; its answers are in %s", eval_set.name, folder / "submission.json")
            return {}
        write_json(folder / "scores.json", about | scores | ({"validation": validation} if validation else {}))
        (folder / "protocol.json").unlink(missing_ok=True)
        log_scores(scores, f"evaluation of {eval_set.name} at step {step}: ")
        return scores

    def _protocol(self, eval_set: EvalSet, corpus: Corpus | None) -> dict[str, Any]:
        max_side, inference = self.settings.model.max_side, self.settings.inference
        too_large = sum(not fits(pair, max_side) for task in eval_set.tasks for pair in task.tests)
        if too_large:
            logger.warning(
                "%s: %d test pairs have a grid over --max-side %d and count as unsolved",
                *(eval_set.name, too_large, max_side),
            )
        unknown = dict.fromkeys(["demonstrations_trained_on", "test_inputs_trained_on"])
        exposure = unknown if corpus is None else corpus.exposure(eval_set.tasks)
        if leaked := exposure["test_inputs_trained_on"]:
            logger.warning("%s: this run trains on %d of its test inputs, so its scores flatter", eval_set.name, leaked)
        return {
            **exposure,
            "initialised_from": self.record.init_from,
            "views": inference.views,
            "rescore_views": inference.rescore_views,
            "task_networks": inference.task_networks,
            "adaptation_steps": 0,
            "too_large": too_large,
        }


def _weights_id(loaded: LoadedModel) -> str:
    """A checksum and not the step, since a step that is repeated on another topology gives slightly other weights."""
    checksum = 0
    for _, weight in sorted(loaded.weights.items()):
        checksum = zlib.crc32(weight.detach().to("cpu", torch.float32).contiguous().numpy().data, checksum)
    return f"{checksum:08x}-{loaded.settings.speed.precision}"
