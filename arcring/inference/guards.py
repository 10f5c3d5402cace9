"""Refusing a path for `arcring solve` or `arcring parity` to write to, before any work is done."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from arcring.checkpoint import folder
from arcring.checkpoint.reading import EXPORT_CONFIG, EXPORT_WEIGHTS, MANIFEST, METADATA, STATE
from arcring.checkpoint.recovery import locate
from arcring.config.reading import PRESETS
from arcring.config.settings import Settings
from arcring.errors import UserError
from arcring.files import user_path
from arcring.inference.options import Options
from arcring.inference.outputs import read_object, record_of
from arcring.inference.results import SUMMARIES, summary_of
from arcring.tasks.documents import is_same_file
from arcring.tasks.sources import source_reads
from arcring.telemetry.records import EVENTS_FILE, METRICS_FILE, STATUS_FILE

CHECKPOINT_FILES = (MANIFEST, STATE, METADATA, "*.distcp")
RUN_FILES = ("config.json", METRICS_FILE, EVENTS_FILE, STATUS_FILE, ".lock.*", *folder.LINKS)


def refuse_bad_outputs(options: Options, outputs: Mapping[str, Path], progress_folder: Path) -> None:
    """`outputs` has each flag's path."""
    if (progress_folder.exists() or progress_folder.is_symlink()) and not progress_folder.is_dir():
        raise UserError(f"{progress_folder} is a file, but the progress is kept in a folder of that name. Move it.")
    inputs = [*_model_files(options.checkpoint), *_code_files(options.model_class, options.augment, options.loss)]
    taken = [progress_folder, *map(record_of, outputs.values())]
    for flag, path in outputs.items():
        if source_reads(options.tasks, path):
            raise UserError(f"{flag} {path} would overwrite the tasks. Name another file.")
        if any(is_same_file(path, each) for each in inputs) or (path.name in SUMMARIES and summary_of(path)):
            raise UserError(f"{flag} {path} would overwrite a file of the model or its run. Name another file.")
        for other in taken:
            if is_same_file(path, other) or _one_holds_the_other(path, other):
                raise UserError(
                    f"{flag} {path} clashes with {other}, which this command also writes. Name another file."
                )
        if (record := record_of(path)).exists() and "work" not in read_object(record):
            raise UserError(f"{record} is not arcring's, and {flag} {path} would overwrite it. Move it.")
        taken.append(path)


def refuse_overwriting_inputs(flag: str, path: Path, settings: Settings, eval_sources: Iterable[str]) -> None:
    """For a command that reads what a new run of `settings` would."""
    launch, code = settings.launch, (settings.model.model_class, settings.episodes.augment, settings.training.loss)
    files = {
        "--config": [] if launch.config is None or launch.config in PRESETS else [user_path(launch.config)],
        "--init-from": _model_files(filter(None, [launch.init_from])),
        "your own code": _code_files(*code),
    }
    readers = [name for name, inputs in files.items() if any(is_same_file(path, each) for each in inputs)]
    readers += [source for source in (*settings.data.train_data, *eval_sources) if source_reads(source, path)]
    if readers:
        raise UserError(f"{flag} {path} would overwrite a file of {readers[0]}. Name another file.")


def _one_holds_the_other(first: Path, second: Path) -> bool:
    first, second = (path.parent.resolve() / path.name for path in (first, second))
    return first.is_relative_to(second) or second.is_relative_to(first)


def _model_files(models: Iterable[Path | str]) -> Iterator[Path]:
    """Those of each checkpoint or export, and of the run that it is in. Others in their folders are the user's."""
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


def _code_files(*names: str | None) -> Iterator[Path]:
    """Where the modules of the user's own code may be. Finding them imports nothing."""
    for name in filter(None, names):
        module = name.partition(":")[0].replace(".", "/")
        yield from (Path(root, module + end) for root in (".", *sys.path) for end in (".py", "/__init__.py"))
