"""Small tasks, and ways to write and compare them, for the tests of the readers."""

import contextlib
import json
import logging
import zipfile
from pathlib import Path
from unittest import mock

from hypothesis import strategies as st

EXAMPLES = Path(__file__).parents[2] / "data" / "examples"


def example(name):
    return json.loads((EXAMPLES / f"{name}.json").read_text())


def examples():
    return {name: example(name) for name in ("crop", "fall", "frame")}


def challenges(tasks):
    return {name: {**task, "test": [{"input": pair["input"]} for pair in task["test"]]} for name, task in tasks.items()}


def solutions(tasks):
    return {name: [pair["output"] for pair in task["test"]] for name, task in tasks.items()}


def as_lists(tasks):
    """A TaskSet as `{id: task}` in the form of a task file."""

    def pairs(part):
        return [{name: grid.tolist() for name, grid in pair._asdict().items() if grid is not None} for pair in part]

    return {task.id: {"train": pairs(task.demos), "test": pairs(task.tests)} for task in tasks}


def encoded(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


def write(path, content):
    """Write bytes, text or a JSON value, and return the path as a source."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(content))
    return str(path)


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, encoded(content))
    return str(path)


@contextlib.contextmanager
def messages():
    """What the package logs, whatever an earlier test in this process did to its logger."""
    logger, lines, handler = logging.getLogger("arcring"), [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    level = logger.level
    logger.setLevel(logging.INFO)
    try:
        with mock.patch.multiple(logger, handlers=[handler], propagate=False):
            yield lines
    finally:
        logger.setLevel(level)


def grids(colours=9):
    def rows(width):
        return st.lists(st.lists(st.integers(0, colours), min_size=width, max_size=width), min_size=1, max_size=3)

    return st.integers(1, 3).flatmap(rows)


_pairs = st.fixed_dictionaries({"input": grids(), "output": grids()})
task_values = st.fixed_dictionaries(
    {"train": st.lists(_pairs, min_size=1, max_size=2), "test": st.lists(_pairs, max_size=2)}
)
task_sets = st.dictionaries(st.sampled_from(["a", "B b", "v1.2", "test", "é究"]), task_values, min_size=1, max_size=3)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 300) | st.floats() | st.text(max_size=2) | grids(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["train", "test", "input", "output", "examples", "id", "attempt_1", "x"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)


def replace_somewhere(data, value):
    """`value` with one part of it, at any depth, replaced by arbitrary JSON."""
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 4)):
        key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value[key] = replace_somewhere(data, value[key])
        return value
    return data.draw(json_values)
