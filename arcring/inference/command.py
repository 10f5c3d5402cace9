"""`arcring solve` once its flags are read."""

import logging
import time
from pathlib import Path

from arcring.config.values import Values
from arcring.errors import UserError
from arcring.files import require_writable, user_path
from arcring.inference.journal import forget_journal
from arcring.inference.loading import read_checkpoint, solving_settings
from arcring.inference.options import Options
from arcring.inference.runner import Answers, Runner
from arcring.runtime.precision import configure_arithmetic
from arcring.runtime.program import is_main_process
from arcring.runtime.stopping import SECONDS_TO_EXIT, Stopped, StopSignal
from arcring.runtime.world import World, join_world
from arcring.tasks.scoring import candidate_ceiling, describe_by_size, score_submission
from arcring.tasks.sources import load_source, source_reads
from arcring.tasks.submission import write_submission
from arcring.tasks.task import TaskSet
from arcring.tasks.values import count
from arcring.telemetry.console import Progress, configure_logging

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_DRAFTS = 20.0
SECONDS_TO_COLLECT_A_RESULT = 5e-5


def run(options: Options, changes: Values, stop_signal: StopSignal) -> None:
    configure_logging(is_main_process())
    stop_signal.time_limit = options.time_limit
    path, adapts = user_path(options.submission), options.adaptation.adapt_steps > 0
    with join_world(options.device, options.timeout, options.threads, stop_signal) as world:
        tasks = world.on_all(lambda: _load_tasks(options))
        checkpoint, _, loaded = read_checkpoint(
            user_path(options.checkpoint), world, lambda saved, _: solving_settings(saved.settings, changes, adapts)
        )
        world.on_main(lambda: require_writable(path.parent, "--submission"))
        configure_arithmetic(loaded.settings.speed, world.device)
        logger.info(
            "Solving %s with %s, step %s: %s, %s, on %s (%s).",
            *(count(len(tasks), "task"), checkpoint.path, f"{checkpoint.step:,}"),
            *(count(loaded.settings.inference.views, "view"), count(options.adaptation.adapt_steps, "adaptation step")),
            *(count(world.size, "rank"), world.device.type),
        )
        folder = path.with_name(f"{path.name}.progress")
        runner = Runner(loaded, tasks, world, options.adaptation, stop_signal, folder, checkpoint.identity)
        stop_signal.reserve = SECONDS_TO_EXIT + SECONDS_TO_COLLECT_A_RESULT * runner.total
        _run_with_drafts(runner, path, world)
        answers = runner.answers()
        world.on_main(lambda: write_submission(path, answers.submission))
        if runner.done == runner.total:
            world.on_main(lambda: forget_journal(folder))
        if world.is_main:
            _show_summary(answers, tasks, path)


def _run_with_drafts(runner: Runner, path: Path, world: World) -> None:
    """Work until all is done or a stop comes. Meanwhile `path` holds a complete submission."""
    due = time.monotonic() + SECONDS_BETWEEN_DRAFTS

    def write_draft() -> None:
        assert runner.journal is not None
        write_submission(path, runner.answers(runner.journal.read()).submission)

    def report(done: int) -> None:
        nonlocal due
        progress.update(done)
        if world.is_main and (start := time.monotonic()) >= due:
            write_draft()
            due = start + max(SECONDS_BETWEEN_DRAFTS, 20 * (time.monotonic() - start))  # At most 5% of the time.

    world.on_main(write_draft)
    if runner.done:
        logger.info("Resuming after %s of %s episodes.", f"{runner.done:,}", f"{runner.total:,}")
    try:
        with Progress(runner.total, runner.done, "solve", "episode") as progress:
            runner.run(report)
    except Stopped as stop:
        logger.warning(
            "Stopped by %s after %s of %s episodes. The same command again does the rest.",
            *(stop.reason, f"{runner.done:,}", f"{runner.total:,}"),
        )


def _load_tasks(options: Options) -> TaskSet:
    tasks, path = load_source(options.tasks), user_path(options.submission)
    if not tasks.test_counts.any():
        raise UserError(f"{options.tasks}: no task has a test input to answer. Give tasks with a `test` list.")
    if path.is_dir():
        raise UserError(f"--submission {path} is a folder. Name a file, such as {path / 'submission.json'}.")
    if source_reads(options.tasks, path):
        raise UserError(f"--submission {path} would overwrite the tasks. Name another file.")
    return tasks


def _show_summary(answers: Answers, tasks: TaskSet, path: Path) -> None:
    tests = [grids for task in answers.candidates.values() for grids in task]
    answered = sum(map(bool, tests))
    rest = "" if answered == len(tests) else ", and placeholders for the rest"
    logger.info("Wrote %s with answers for %s of %s%s.", path, f"{answered:,}", count(len(tests), "test input"), rest)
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
