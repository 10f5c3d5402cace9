"""`arcring solve` once its flags are read."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from arcring.config.values import Values
from arcring.errors import UserError
from arcring.files import require_writable, user_path
from arcring.inference.journal import Journal, Results, forget_journal
from arcring.inference.loading import LoadedModel
from arcring.inference.options import Options
from arcring.inference.plan import Answers
from arcring.inference.solve_job import SolveJob
from arcring.inference.work_queue import WorkQueue
from arcring.runtime.precision import configure_arithmetic
from arcring.runtime.program import is_main_process
from arcring.runtime.stopping import SECONDS_TO_EXIT, Stopped, StopSignal
from arcring.runtime.world import World, join_world
from arcring.tasks.scoring import candidate_ceiling, score_submission
from arcring.tasks.sources import load_source, parse_source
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
    with join_world(options.device, options.timeout, options.threads, stop_signal) as world:
        tasks = world.on_all(lambda: _load_tasks(options))
        trained = world.on_main(lambda: LoadedModel.load(user_path(options.checkpoint), changes))
        world.on_main(lambda: require_writable(user_path(options.submission).parent, "--submission"))
        configure_arithmetic(trained.settings.speed, world.device)
        logger.info(
            "Solving %s with %s: %s, %s, on %s (%s).",
            *(count(len(tasks), "task"), trained.description, count(trained.settings.inference.views, "view")),
            *(count(options.adaptation.adapt_steps, "adaptation step"), count(world.size, "rank"), world.device.type),
        )
        work = SolveJob(trained, tasks, options.adaptation, world.device, may_stop=True)
        stop_signal.reserve = SECONDS_TO_EXIT + SECONDS_TO_COLLECT_A_RESULT * work.total
        answers = solve_into(user_path(options.submission), work, world, stop_signal)
        if world.is_main:
            _show_scores(answers, tasks)


def solve_into(path: Path, work: SolveJob, world: World, stop_signal: StopSignal) -> Answers:
    """Do as much of `work` as `watch` allows. From the start, `path` holds a complete submission."""
    folder = path.with_name(f"{path.name}.progress")
    journal = Journal(folder, work.identity)
    draft = _now_and_then(lambda: write(journal.read()))

    def write(results: Results) -> None:
        write_submission(path, work.answers(results).submission)

    def report(done: int) -> None:
        progress.update(done)
        if world.is_main:
            draft()

    queue = WorkQueue(world, stop_signal, journal, report)
    world.on_main(lambda: write(queue.results))
    if queue.results:
        logger.info("Resuming after %s of %s episodes.", f"{len(queue.results):,}", f"{work.total:,}")
    try:
        with Progress(work.total, len(queue.results), "solve", "episode") as progress:
            work.run(queue)
    except Stopped as stop:
        logger.warning(
            "Stopped by %s after %s of %s episodes. The same command again does the rest.",
            *(stop.reason, f"{len(queue.results):,}", f"{work.total:,}"),
        )
    answers = work.answers(queue.results)
    world.on_main(lambda: write_submission(path, answers.submission))
    if len(queue.results) == work.total:
        world.on_main(lambda: forget_journal(folder))
    tests = [grids for task in answers.candidates.values() for grids in task]
    answered = sum(map(bool, tests))
    rest = "" if answered == len(tests) else ", and placeholders for the rest"
    logger.info("Wrote %s with answers for %s of %s%s.", path, f"{answered:,}", count(len(tests), "test input"), rest)
    return answers


def _now_and_then(action: Callable[[], None]) -> Callable[[], None]:
    """`action`, but not so often that it takes over a twentieth of the time."""
    due = time.monotonic() + SECONDS_BETWEEN_DRAFTS

    def perhaps() -> None:
        nonlocal due
        if (start := time.monotonic()) >= due:
            action()
            due = start + max(SECONDS_BETWEEN_DRAFTS, 20 * (time.monotonic() - start))

    return perhaps


def _load_tasks(options: Options) -> TaskSet:
    tasks, path = load_source(options.tasks), user_path(options.submission)
    if not tasks.test_counts.any():
        raise UserError(f"{options.tasks}: no task has a test input to answer. Give tasks with a `test` list.")
    if path.is_dir():
        raise UserError(f"--submission {path} is a folder. Name a file, such as {path / 'submission.json'}.")
    if path.resolve() == user_path(parse_source(options.tasks).location).resolve():
        raise UserError(f"--submission {path} would overwrite the tasks. Name another file.")
    return tasks


def _show_scores(answers: Answers, tasks: TaskSet) -> None:
    if any(task.tests and all(pair.output is not None for pair in task.tests) for task in tasks):
        scores = score_submission(answers.submission, tasks)
        logger.info(
            "score %.4f (95%% interval %.4f to %.4f)  pass_at_1 %.4f  any_candidate %.4f  per_output %.4f  "
            "fully_solved %.4f  tasks %d",
            *(scores["score"], *scores["score_interval"], scores["pass_at_1"]),
            candidate_ceiling(answers.candidates, tasks),
            *(scores["per_output"], scores["fully_solved"], scores["tasks"]),
        )
