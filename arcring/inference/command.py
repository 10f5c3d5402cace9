"""`arcring solve` once its flags are read."""

import json
import logging
import time
from functools import partial
from pathlib import Path

from arcring.config.values import Values
from arcring.errors import UserError
from arcring.files import require_writable, user_path
from arcring.inference.guards import refuse_bad_outputs
from arcring.inference.loading import read_ensemble
from arcring.inference.options import Options
from arcring.inference.outputs import Output, read_object
from arcring.inference.results import SUBMISSION, SUMMARIES, keep_results_aside, summary_of
from arcring.inference.runner import Answers, Runner
from arcring.runtime.precision import configure_arithmetic
from arcring.runtime.program import is_main_process
from arcring.runtime.stopping import SECONDS_TO_EXIT, Stopped, StopSignal
from arcring.runtime.world import World, join_world
from arcring.tasks.scoring import candidate_ceiling, describe_by_size, score_submission
from arcring.tasks.sources import load_source
from arcring.tasks.submission import as_json
from arcring.tasks.task import TaskSet
from arcring.tasks.values import count
from arcring.telemetry.console import configure_logging

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_DRAFTS = 20.0
SECONDS_TO_COLLECT_A_RESULT = 5e-5


class Writer:
    """The submission, and the candidates if they are wanted. Only rank 0 writes."""

    def __init__(self, options: Options, tasks: TaskSet, work: str) -> None:
        self._tests = dict(zip(tasks.ids, tasks.test_counts.tolist(), strict=True))
        self._outputs = [Output(path, work, _progress_folder(options)) for path in _output_paths(options).values()]
        self.path = self._outputs[0].path

    def holds_these_tasks(self) -> bool:
        """Whether the file that is there has an entry for each test input."""
        found = read_object(self.path)
        return {task: len(entries) for task, entries in found.items() if isinstance(entries, list)} == self._tests

    def write(self, answers: Answers, complete: bool = False) -> bool:
        """Returns False if the submission that was there is better, and stays."""
        if not (complete or answers.answered or self._outputs[0].record) and self.holds_these_tasks():
            return False  # It may be this work's, finished by a release that kept no record.
        if self.path.name == SUBMISSION and any(summary_of(self.path.with_name(name)) for name in SUMMARIES):
            keep_results_aside(self.path.parent)
        written = []
        for output, as_text in zip(self._outputs, (_submission_text, _candidates_text), strict=False):
            if complete:
                output.write_complete(as_text(answers))
            written.append(complete or output.write_partial(as_text(answers)))
        return written[0]

    def put_back(self) -> None:
        """Restore the files that the drafts have replaced. The journal can give the drafts again."""
        for output in self._outputs:
            output.put_back()


def run(options: Options, changes: Values, stop_signal: StopSignal) -> None:
    configure_logging(is_main_process())
    with join_world(options.device, options.timeout, options.threads, stop_signal) as world:
        try:
            tasks = world.on_all_unless_stopped(lambda: _load_tasks(options, world.is_main), stop_signal)
        except Stopped as stop:
            logger.warning("Stopped by %s while the tasks were being read. Nothing was written.", stop.reason)
            return
        # Only now: however short the limit is, there must be a submission, and that needs the tasks.
        stop_signal.time_limit, stop_signal.reserve = options.time_limit, SECONDS_TO_EXIT
        try:
            runner = _start(options, changes, tasks, world, stop_signal)
        except Stopped as stop:
            logger.warning("Stopped by %s while the model was being read.", stop.reason)
            world.on_main(lambda: _write_placeholders(options, tasks))
            return
        writer = Writer(options, tasks, runner.work)
        try:
            complete = _run_with_drafts(runner, writer, world, stop_signal)
        except UserError:
            world.on_main(writer.put_back)
            raise
        world.on_main(lambda: _finish(runner, writer, tasks, complete))
        if options.adaptation.adapt_steps and world.is_main:
            _show_adaptation(runner.adapted_steps(), len(tasks))


def _output_paths(options: Options) -> dict[str, Path]:
    paths = {"--submission": options.submission, "--candidates": options.candidates}
    return {flag: user_path(path) for flag, path in paths.items() if path is not None}


def _progress_folder(options: Options) -> Path:
    path = user_path(options.submission)
    return path.with_name(f"{path.name}.progress")


def _load_tasks(options: Options, checks_outputs: bool) -> TaskSet:
    tasks, outputs = load_source(options.tasks), _output_paths(options)
    if not tasks.test_counts.any():
        raise UserError(f"{options.tasks}: no task has a test input to answer. Give tasks with a `test` list.")
    for flag, path in outputs.items():
        if path.is_dir():
            raise UserError(f"{flag} {path} is a folder. Name a file, such as {path / flag[2:]}.json.")
    if checks_outputs:
        refuse_bad_outputs(options, outputs, _progress_folder(options))
    return tasks


def _start(options: Options, changes: Values, tasks: TaskSet, world: World, stop_signal: StopSignal) -> Runner:
    paths, steps = [user_path(path) for path in options.checkpoint], options.adaptation.adapt_steps
    checkpoints, members = zip(*read_ensemble(paths, world, changes, bool(steps), stop_signal), strict=True)
    for flag, path in _output_paths(options).items():
        world.on_main(partial(require_writable, path.parent, flag))
    configure_arithmetic(members[0].settings.speed, world.device)
    logger.info(
        "Solving %s with %s: %s, %s, on %s (%s).",
        count(len(tasks), "task"),
        " and ".join(f"{checkpoint.path}, step {checkpoint.step:,}" for checkpoint in checkpoints),
        count(sum(loaded.settings.inference.views for loaded in members), "view"),
        "adaptation within the time limit" if steps == "auto" else count(steps, "adaptation step"),
        *(count(world.size, "rank"), world.device.type),
    )
    weights_id = "+".join(checkpoint.identity for checkpoint in checkpoints)
    return Runner(members, tasks, world, options.adaptation, stop_signal, _progress_folder(options), weights_id)


def _write_placeholders(options: Options, tasks: TaskSet) -> None:
    """Before the model is read the work has no name, so any submission for these tasks may be its finished one."""
    writer = Writer(options, tasks, work="")
    if writer.holds_these_tasks():
        logger.info("%s stays as it was.", writer.path)
    else:
        writer.write(Answers({task.id: [[] for _ in task.tests] for task in tasks}))
        logger.info("Wrote %s with placeholders.", writer.path)


def _run_with_drafts(runner: Runner, writer: Writer, world: World, stop_signal: StopSignal) -> bool:
    """Work until all is done, and say whether it is. Meanwhile the submission has an entry for every test input."""
    due = time.monotonic() + SECONDS_BETWEEN_DRAFTS

    def report(done: int) -> None:
        nonlocal due
        stop_signal.reserve = SECONDS_TO_EXIT + SECONDS_TO_COLLECT_A_RESULT * done
        if world.is_main and (start := time.monotonic()) >= due:
            if (answers := runner.answers(from_journal=True)).answered:
                writer.write(answers)
            due = start + max(SECONDS_BETWEEN_DRAFTS, 20 * (time.monotonic() - start))  # At most 5% of the time.

    world.on_main(lambda: (writer.holds_these_tasks() and not runner.done) or writer.write(runner.answers()))
    try:
        runner.prepare()
        if runner.done:
            logger.info("Resuming after %s of %s episodes.", f"{runner.done:,}", f"{runner.total:,}")
        runner.run(report)
    except Stopped as stop:
        logger.warning(
            "Stopped by %s after %s of %s episodes. The same command again does the rest.",
            *(stop.reason, f"{runner.done:,}", f"{runner.total:,}"),
        )
        return False
    return True


def _finish(runner: Runner, writer: Writer, tasks: TaskSet, complete: bool) -> None:
    answers = runner.answers()
    if not writer.write(answers, complete):
        logger.info("%s keeps its earlier answers, which are more complete than these.", writer.path)
        return
    if complete:
        runner.forget()
    _show_summary(answers, tasks, writer.path)


def _submission_text(answers: Answers) -> str:
    return json.dumps(as_json(answers.submission), separators=(",", ":")) + "\n"


def _candidates_text(answers: Answers) -> str:
    lines = (
        {"task": task, "test": test, "candidates": [each._asdict() | {"grid": each.grid.tolist()} for each in ranked]}
        for task, tests in answers.ranked.items()
        for test, ranked in enumerate(tests)
    )
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


def _show_adaptation(steps: list[int], tasks: int) -> None:
    span = " to ".join(f"{each:,}" for each in sorted({min(steps), max(steps)})) if steps else ""
    logger.info("Adapted %s of %s%s.", f"{len(steps):,}", count(tasks, "task"), span and f", with {span} steps each")


def _show_summary(answers: Answers, tasks: TaskSet, path: Path) -> None:
    answered, tests = answers.answered, int(tasks.test_counts.sum())
    rest = "" if answered == tests else ", and placeholders for the rest"
    logger.info("Wrote %s with answers for %s of %s%s.", path, f"{answered:,}", count(tests, "test input"), rest)
    if any(task.tests and all(pair.output is not None for pair in task.tests) for task in tasks):
        scores = score_submission(answers.submission, tasks)
        logger.info(
            "score %.4f (95%% interval %.4f to %.4f)  pass_at_1 %.4f  any_candidate %.4f  per_output %.4f  "
            "fully_solved %.4f  tasks %d",
            *(scores["score"], *scores["score_interval"], scores["pass_at_1"]),
            candidate_ceiling(answers.candidates, tasks),
            *(scores["per_output"], scores["fully_solved"], scores["tasks"]),
        )
        logger.info("%s", describe_by_size(scores["by_size"]))
