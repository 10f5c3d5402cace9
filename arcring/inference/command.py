"""`arcring solve` once its flags are read."""

import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from arcring.checkpoint import folder
from arcring.checkpoint.reading import EXPORT_CONFIG, EXPORT_WEIGHTS, MANIFEST, METADATA, STATE, TRANSFORMERS_RECORD
from arcring.checkpoint.recovery import locate
from arcring.config.values import Values
from arcring.errors import ArcringError, UserError
from arcring.files import require_writable, user_path
from arcring.inference.journal import digest
from arcring.inference.loading import read_ensemble
from arcring.inference.options import Options
from arcring.inference.runner import Answers, Runner
from arcring.inference.scores import leaked_tasks, log_scores, score_answers
from arcring.outputs import check_output, is_same_path, is_stream, write_outputs
from arcring.runtime.program import is_main_process
from arcring.runtime.stopping import SECONDS_TO_EXIT, Stopped, StopSignal
from arcring.runtime.world import World, join_world
from arcring.tasks.sources import load_source, source_reads
from arcring.tasks.submission import as_json
from arcring.tasks.task import TaskSet
from arcring.tasks.values import count, some
from arcring.telemetry.console import configure_logging
from arcring.telemetry.records import EVENTS_FILE, METRICS_FILE, STATUS_FILE

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_DRAFTS = 20.0
SECONDS_TO_COLLECT_A_RESULT = 5e-5
CHECKPOINT_FILES = (MANIFEST, STATE, METADATA, "*.distcp")
RUN_FILES = (folder.CONFIG_FILE, METRICS_FILE, EVENTS_FILE, STATUS_FILE, ".lock.*", *folder.LINKS)


def run(options: Options, changes: Values, stop_signal: StopSignal) -> None:
    configure_logging(is_main_process())
    # Answers that go to a pipe or a file through the standard output must not be mixed with the log.
    stdout = Path("/dev/stdout")
    is_taken = not stdout.is_char_device() and any(is_same_path(path, stdout) for path in _paths(options).values())
    with (
        redirect_stdout(sys.stderr if is_taken else sys.stdout),
        join_world(options.device, options.timeout, options.threads, stop_signal) as world,
    ):
        _solve(options, changes, world, stop_signal)


def _solve(options: Options, changes: Values, world: World, stop_signal: StopSignal) -> None:
    try:
        tasks = world.on_all_unless_stopped(lambda: _load_tasks(options, world.is_main), stop_signal)
    except Stopped as stop:
        logger.warning("Stopped by %s while the tasks were being read. Nothing was written.", stop.reason)
        return
    # The time limit applies only from here: even a submission of placeholders needs the tasks to have been read.
    stop_signal.time_limit, stop_signal.reserve = options.time_limit, SECONDS_TO_EXIT
    try:
        runner = _start(options, changes, tasks, world, stop_signal)
    except Stopped as stop:
        logger.warning("Stopped by %s while the model was being read.", stop.reason)
        world.on_main(Writer(options, tasks).finish_without_answers)
        return
    writer = Writer(options, tasks, runner.work)
    complete = _run_with_drafts(runner, writer, world, stop_signal)
    world.on_main(lambda: _finish(runner, writer, tasks, complete))


def _load_tasks(options: Options, checks_outputs: bool) -> TaskSet:
    tasks = load_source(options.tasks)
    if not tasks.test_counts.any():
        raise UserError(f"{options.tasks}: no task has a test input to answer. Give tasks with a `test` list.")
    if checks_outputs:
        _check_outputs(options)
    return tasks


def _start(options: Options, changes: Values, tasks: TaskSet, world: World, stop_signal: StopSignal) -> Runner:
    paths, steps = options.models(changes), options.adaptation.adapt_steps
    checkpoints, members = zip(*read_ensemble(paths, world, changes, bool(steps), stop_signal), strict=True)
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


def _run_with_drafts(runner: Runner, writer: "Writer", world: World, stop_signal: StopSignal) -> bool:
    """Work until all is done, and say whether it is. Meanwhile the best answers so far are written now and then."""
    due, seconds_to_write = time.monotonic() + SECONDS_BETWEEN_DRAFTS, 0.0

    def report(done: int) -> None:
        nonlocal due, seconds_to_write
        stop_signal.reserve = SECONDS_TO_EXIT + max(SECONDS_TO_COLLECT_A_RESULT * done, 3 * seconds_to_write)
        if world.is_main and (start := time.monotonic()) >= due:
            writer.write_draft(runner.answers(from_journal=True))
            seconds_to_write = time.monotonic() - start
            due = start + max(SECONDS_BETWEEN_DRAFTS, 20 * seconds_to_write)  # At most 5% of the time.

    world.on_main(lambda: writer.write_draft(runner.answers()))
    try:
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


def _finish(runner: Runner, writer: "Writer", tasks: TaskSet, complete: bool) -> None:
    answers, tests = runner.answers(), int(tasks.test_counts.sum())
    if not answers.answered:
        writer.finish_without_answers()
        return
    writer.finish(answers, complete)
    if complete:
        runner.forget()
    answered = f"{answers.answered:,} of {count(tests, 'test input')}"
    lacking = [task for task, ranked in answers.ranked.items() if not all(ranked)]
    rest = f". The rest have placeholders, and count as unsolved: {some(lacking)}" if lacking else ""
    logger.info("Wrote %s with answers for %s%s.", writer.path, answered, rest)
    logger.info("%s", runner.summary())
    log_scores(score_answers(answers, tasks, leaked_tasks(runner.members, tasks)))


class Writer:
    """The submission, and the candidates if they are wanted. Only rank 0 writes.

    A draft is a partial output. The progress folder lists the drafts' digests, so that a resumed solve recognises them
    and replaces them without a backup.
    """

    def __init__(self, options: Options, tasks: TaskSet, work: str = "") -> None:
        self._paths = list(_paths(options).values())
        self.path = self._paths[0]
        self._drafts = _progress_folder(options) / f"{work}.drafts"
        self._tests = dict(zip(tasks.ids, tasks.test_counts.tolist(), strict=True))
        self._placeholders = self._contents(Answers({task: [[]] * tests for task, tests in self._tests.items()}))

    def write_draft(self, answers: Answers) -> None:
        """Placeholders go only where there is no file. A device or a pipe gets nothing until the end."""
        if answers.answered:
            files = self._contents(answers)
            self._write({path: files[path] for path in files if not is_stream(path)}, complete=False)
        elif not self.path.exists():
            write_outputs({path: content for path, content in self._placeholders.items() if not path.exists()})

    def finish(self, answers: Answers, complete: bool) -> None:
        self._write(self._contents(answers), complete)
        if complete:
            self._drafts.unlink(missing_ok=True)

    def finish_without_answers(self) -> None:
        """The command succeeds only if it leaves a submission for its tasks."""
        found = _read(self.path)
        if found in (None, self._placeholders[self.path]):
            write_outputs({path: content for path, content in self._placeholders.items() if _read(path) is None})
            logger.warning("No test input was answered, so %s has only placeholders, and there is no score.", self.path)
        elif _entries(found) == self._tests:
            logger.warning("No test input was answered, so %s stays as it was, with its earlier answers.", self.path)
        else:
            raise ArcringError(
                f"no test input was answered, so {self.path} stays as it was, and it is not a submission for these "
                "tasks. Allow more time, or name a new file."
            )

    def _write(self, files: dict[Path, bytes], complete: bool) -> None:
        found = {path: _read(path) for path in files}
        drafts = (_read(self._drafts) or b"").decode(errors="replace").split()
        unfinished = [path for path, old in found.items() if old == self._placeholders[path] or digest(old) in drafts]
        # A file that already has this content may be the finished result of other work, so it is not listed as a draft.
        if not complete and (changed := [content for path, content in files.items() if content != found[path]]):
            self._drafts.parent.mkdir(parents=True, exist_ok=True)
            with self._drafts.open("a") as file:
                file.writelines(f"{digest(content)}\n" for content in changed)
        write_outputs(files, unfinished)

    def _contents(self, answers: Answers) -> dict[Path, bytes]:
        forms = zip(self._paths, ([as_json(answers.submission)], _candidate_lines(answers)), strict=False)
        return {
            path: "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()
            for path, lines in forms
        }


def _candidate_lines(answers: Answers) -> Iterator[dict[str, object]]:
    for task, tests in answers.ranked.items():
        for test, ranked in enumerate(tests):
            candidates = [each._asdict() | {"grid": each.grid.tolist()} for each in ranked]
            yield {"task": task, "test": test, "candidates": candidates}


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() and not is_stream(path) else None


def _entries(submission: bytes) -> dict[str, int]:
    """The number of entries for each task, or nothing if this is not a submission."""
    try:
        return {task: len(entries) for task, entries in json.loads(submission).items() if isinstance(entries, list)}
    except (ValueError, RecursionError, AttributeError):
        return {}


def _paths(options: Options) -> dict[str, Path]:
    paths = {"--submission": options.submission, "--candidates": options.candidates}
    return {flag: user_path(path) for flag, path in paths.items() if path is not None}


def _progress_folder(options: Options) -> Path:
    """It is beside the submission, or in the working folder if the submission is a device or a pipe."""
    path = user_path(options.submission)
    return (Path() if is_stream(path) else path.parent) / f"{path.name}.progress"


def _check_outputs(options: Options) -> None:
    inputs = [
        *model_files(options.checkpoint),
        *_pretrained_files(options.pretrained),
        *code_files(options.model_class, options.augment, options.loss),
    ]
    taken = [progress := _progress_folder(options)]
    for flag, path in _paths(options).items():
        check_output(flag, path, inputs, partial(source_reads, options.tasks))
        for other in taken:
            if _holds(path, other) or _holds(other, path):
                raise UserError(
                    f"{flag} {path} clashes with {other}, which this command also writes. Name another file."
                )
        taken.append(path)
    if (progress.exists() or progress.is_symlink()) and not progress.is_dir():
        raise UserError(f"{progress} is a file, but the progress is kept in a folder of that name. Move it.")
    if progress.parent.exists():
        require_writable(progress.parent, "--submission")


def _pretrained_files(name: str | None) -> Iterator[Path]:
    for pattern in ("config.json", "model*.safetensors*", "tokenizer*", TRANSFORMERS_RECORD) if name else ():
        yield from user_path(name or "").glob(pattern)


def _holds(outer: Path, inner: Path) -> bool:
    return any(is_same_path(outer, path) for path in (inner, *inner.parents))


def model_files(models: Iterable[Path | str]) -> Iterator[Path]:
    """The files that arcring wrote for each checkpoint or export and for its run, not the user's files beside them."""
    for named in models:
        try:
            found = locate(user_path(named))
        except UserError:
            continue  # Reading it will say why.
        run = found.parent if folder.number_of(found) >= 0 else found
        checkpoints = folder.numbered(run)
        yield from (found / name for name in (EXPORT_CONFIG, EXPORT_WEIGHTS))
        yield from (path for pattern in RUN_FILES if checkpoints for path in run.glob(pattern))
        for each in {found, *checkpoints, *(run / link for link in folder.LINKS)}:
            yield from (path for pattern in CHECKPOINT_FILES for path in each.glob(pattern))


def code_files(*names: str | None) -> Iterator[Path]:
    """Where the modules of the user's own code may be. Finding them imports nothing."""
    for name in filter(None, names):
        module = name.partition(":")[0].replace(".", "/")
        yield from (Path(root, module + end) for root in (".", *sys.path) for end in (".py", "/__init__.py"))
