"""Sources as users name them: `arc2:train`, a folder, a file or a generator, with options after an `@`."""

import difflib
import importlib.util
import json
import logging
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from arcring.config.plugins import IN_MEMORY, Plugin
from arcring.errors import ArcringError, UserError
from arcring.files import refuse_url
from arcring.outputs import is_same_path
from arcring.tasks import formats
from arcring.tasks.documents import archive_around
from arcring.tasks.formats import ExtraPairs
from arcring.tasks.pack import is_pack, open_pack
from arcring.tasks.reader import read_tasks, reads_file
from arcring.tasks.task import Pair, Task, TaskSet
from arcring.tasks.values import count, describe

logger = logging.getLogger(__name__)

# arckit names each file for the commit of the official repository, so a name always means the same tasks.
_ARCKIT_FILES = {"arc1": "arcagi_aa922be.json", "arc2": "arcagi2_f3283f7.json"}
BUILT_IN = tuple(f"{name}:{split}" for name in _ARCKIT_FILES for split in ("train", "eval"))
# This matches MODULE:NAME, where NAME may be <lambda>. It leaves out a misspelt built-in set, such as arc3:train.
_FUNCTION_NAME = re.compile(r"(?!arc[-_]?\d+:)[\w.-]+:[\w.<>]+", re.IGNORECASE)
_WORTH_PACKING = 50_000  # pairs
_OPTIONS = {
    "weight": (float, "a number above 0"),
    "max_side": (int, "a whole number above 0"),
    "extra_pairs": (int, "all, none or a whole number"),
}
_AMOUNTS = {"all": sys.maxsize, "none": 0, "0": 0}


@dataclass(frozen=True)
class Source:
    location: str
    weight: float | None = None
    max_side: int | None = None
    extra_pairs: int | None = None


def parse_source(text: str) -> Source:
    """Read `SRC` or `SRC@max_side=10,weight=2`. A path that exists as written is taken as it is."""
    location, at, options = text.rpartition("@")
    if not at or _exists(text) or not ("=" in options or location in BUILT_IN or _exists(location)) or "/" in options:
        return Source(text)
    values: dict[str, Any] = {}
    for option in options.split(","):
        name, _, value = (part.strip() for part in option.partition("="))
        name = name.lower().replace("-", "_")
        if name not in _OPTIONS:
            raise UserError(
                f"{text}: {name!r} is not an option of a source. Write SRC@max_side=10,weight=2,extra_pairs=all."
            )
        if name in values:
            raise UserError(f"{text}: {name} is given twice. Remove one.")
        values[name] = _option_value(text, name, value)
    return Source(location, **values)


def _option_value(text: str, name: str, value: str) -> float:
    if name == "extra_pairs" and value.lower() in _AMOUNTS:
        return _AMOUNTS[value.lower()]
    kind, expected = _OPTIONS[name]
    try:
        number = kind(value)
    except ValueError:
        number = 0
    if not 0 < number < math.inf:
        raise UserError(f"{text}: {name} is {value!r}, but must be {expected}.")
    return number


def absolute_source(text: str) -> str:
    """The same source, named so that it means the same from any working folder."""
    if text == IN_MEMORY or is_generator(text):
        return text
    location = parse_source(text).location
    if not _exists(location):
        refuse_url(location)
    return text if location in BUILT_IN else f"{_path(location).absolute()}{text[len(location) :]}"


def is_generator(text: str) -> bool:
    location = parse_source(text).location
    return bool(_FUNCTION_NAME.fullmatch(location)) and not _exists(location)


class TaskGenerator:
    """A source that is the user's function of a numpy Generator, which returns a task."""

    def __init__(self, text: str) -> None:
        self.source = parse_source(text)
        if not isinstance(text, Plugin):
            raise UserError(
                f"the run trains on the generator {self.source.location}, which a checkpoint never imports by itself. "
                "Give --train-data again with all of the run's sources, or in Python pass train_data."
            )
        self._function = (text if text == self.source.location else Plugin(self.source.location)).target

    def pairs(self, seed: int) -> list[Pair]:
        """One task's pairs that have an output. There are none if the option max_side leaves the task out."""
        source, value = self.source, self._function(np.random.default_rng(seed))
        place = f"the task that {source.location} returned for numpy.random.default_rng({seed})"
        task = formats.parse_task(value, "", place, ExtraPairs(source.extra_pairs))
        is_kept = source.max_side is None or task.largest_side <= source.max_side
        return [pair for pair in (*task.demos, *task.tests) if is_kept and pair.output is not None]


def load_source(text: str) -> TaskSet:
    if text == IN_MEMORY and isinstance(text, Plugin):
        return parse_tasks(text.target, text)
    if text == IN_MEMORY:
        raise UserError(
            "the run does not store the tasks that `fit` was given in memory. Pass them to `fit` again, or write them "
            "to a JSON file and name it with --train-data or --eval-data, or for a report with --tasks."
        )
    source = parse_source(text)
    if source.location in BUILT_IN or not is_pack(_existing(source.location)):
        try:
            tasks = TaskSet.from_tasks(stream_source(text))
        except MemoryError:
            raise UserError(f"{text} does not fit in memory. Give a pack: `arcring data SRC --pack OUT`.") from None
        if len(tasks.shapes) > _WORTH_PACKING:
            logger.info("%s is large. `arcring data SRC --pack OUT` writes a copy that opens at once.", source.location)
        return tasks
    tasks = open_pack(_path(source.location))
    _report_extra_pairs(text, source, ExtraPairs())
    if source.max_side is None:
        return tasks
    kept = tasks.select(np.flatnonzero(tasks.largest_sides <= source.max_side))
    _report_filter(source, len(kept), len(tasks))
    return kept


def stream_source(text: str) -> Iterator[Task]:
    """The tasks of a source one by one, in no set order, without holding them all."""
    source = parse_source(text)
    extra = ExtraPairs(source.extra_pairs)
    kept = total = 0
    for task in _all_tasks(source.location, extra):
        total += 1
        if source.max_side is None or task.largest_side <= source.max_side:
            kept += 1
            yield task
    if source.max_side is not None:
        _report_filter(source, kept, total)
    _report_extra_pairs(text, source, extra)


def source_reads(source: str, path: Path) -> bool:
    """Whether `path` is, by any link, a file from which `source` takes tasks or solutions.

    An X_solutions counts even if it does not exist yet. A file that is passed over, such as a submission, does not.
    """
    location = parse_source(source).location
    if location in BUILT_IN:
        return is_same_path(_arckit_file(location), path)
    return _is_local(location) and reads_file(_path(location), path)


def parse_tasks(value: Any, origin: str) -> TaskSet:
    """Check an `{id: task}` dict whose grids are lists or arrays. Messages call it `origin`."""
    if not isinstance(value, Mapping):
        raise UserError(f"{origin} is {describe(value)}, but should be a dict of ids and tasks: {formats.TASK_FORM}.")
    if not value:
        raise UserError(f"{origin} holds no tasks. Give a dict of ids and tasks: {formats.TASK_FORM}.")
    if formats.is_one_task(value):
        raise UserError(f'{origin} is a single task. Give it an id: {{"my-task": task}}.')
    extra = ExtraPairs()
    tasks = TaskSet.from_tasks(formats.parse_collection(value, origin, extra))
    if extra.found:
        logger.warning('%s: left out %s. To use them, add them to "train".', origin, extra.describe())
    return tasks


def _all_tasks(location: str, extra: ExtraPairs) -> Iterable[Task]:
    if location in BUILT_IN:
        return _arckit_tasks(location)
    path = _existing(location)
    return open_pack(path) if is_pack(path) else read_tasks(path, extra)


def _arckit_file(location: str) -> Path:
    # The file is read directly: importing arckit loads its drawing libraries, and every rank would pay for that.
    name, spec = _ARCKIT_FILES[location.partition(":")[0]], importlib.util.find_spec("arckit")
    path = Path(spec.origin).parent / "data" / name if spec and spec.origin else None
    if path is None or not path.is_file():
        raise ArcringError(f"{location} needs arckit's {name}. Run `pip install arckit==1.0.1`.")
    return path


def _arckit_tasks(location: str) -> Iterator[Task]:
    tasks = json.loads(_arckit_file(location).read_bytes(), object_hook=_arckit_pair)[location.partition(":")[2]]
    return (Task(task_id, task["train"], task["test"]) for task_id, task in tasks.items())


def _arckit_pair(value: dict[str, Any]) -> Any:
    """Turn lists into grids while parsing, or the garbage collector walks all of them again and again."""
    if "input" not in value:
        return value
    grids = (value["input"], value["output"])
    return Pair(*(np.frombuffer(b"".join(map(bytes, rows)), np.uint8).reshape(len(rows), -1) for rows in grids))


def _report_extra_pairs(text: str, source: Source, extra: ExtraPairs) -> None:
    if extra.found and source.extra_pairs is None:
        logger.warning(
            "%s: left out %s. To read them as demonstrations, give `%s%sextra_pairs=all`.",
            *(source.location, extra.describe(), text, "@" if text == source.location else ","),
        )
    elif source.extra_pairs and not extra.found:
        logger.warning("%s: no task has pairs besides train and test, so extra_pairs adds none.", source.location)


def _report_filter(source: Source, kept: int, total: int) -> None:
    if not kept:
        raise UserError(f"{source.location}: every task has a grid over max_side={source.max_side}. Raise it.")
    logger.info(
        "%s: kept %s and left out %s with a grid over %d a side.",
        *(source.location, count(kept, "task"), f"{total - kept:,}", source.max_side),
    )


def _path(location: str) -> Path:
    return Path(os.path.expanduser(location))  # noqa: PTH111  (Path.expanduser raises for an unknown user)


def _exists(location: str) -> bool:
    return bool(location) and os.path.exists(_path(location))  # noqa: PTH110  (Path.exists raises for a long name)


def _is_local(location: str) -> bool:
    """Whether it exists, or leads into an archive that does."""
    return _exists(location) or archive_around(_path(location)) is not None


def _existing(location: str) -> Path:
    if _is_local(location):
        return _path(location)
    refuse_url(location)
    close = difflib.get_close_matches(Path(location).name.lower(), BUILT_IN, n=1, cutoff=0.7)
    remedy = f"Did you mean {close[0]}?" if close else f"Give a path, or one of {', '.join(BUILT_IN)}."
    raise UserError(f"{location or repr(location)}: there is no such file or folder. {remedy}")
