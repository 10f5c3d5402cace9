"""The user's own code in the settings: a model class, a loss, an augmentation and generators of tasks.

Each is named `MODULE:NAME`. A name that the command gives is a `Plugin`, which can import its object. A name that a
checkpoint records is a plain string, which cannot. So opening a checkpoint never runs code.
"""

import importlib.util
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from arcring.config.settings import Settings, flag
from arcring.errors import UserError

PLUGIN_GROUPS = {"model_class": "model", "loss": "training", "augment": "episodes"}
SOURCE_SETTINGS = ("train_data", "eval_data")
IN_MEMORY = "<tasks in memory>"
STOCK_MODEL_NAMES = ("arcring:Transformer", "arcring.models.grid.transformer:Transformer")
IMPORTABLE = re.compile(r"(?!\d)\w+(\.(?!\d)\w+)*:(?!\d)\w+(\.(?!\d)\w+)*")


class Plugin(str):
    """A name with the right to import what it names, or with the object that `fit` was given in its place."""

    @cached_property
    def target(self) -> Any:
        if not IMPORTABLE.fullmatch(self):
            raise UserError(f"cannot import {str(self)!r}. Write MODULE:NAME, such as my_code:Mine for my_code.py.")
        folder = str(Path.cwd())
        if folder not in sys.path:  # Python adds it for `python -m`, but not for the `arcring` command.
            sys.path.append(folder)
        try:
            target = _resolve(*self.split(":"))
        except (ImportError, AttributeError, SyntaxError) as error:
            raise UserError(
                f"cannot import {self}: {error}. MODULE must be installed, on PYTHONPATH or in the working folder."
            ) from None
        if not callable(target):
            raise UserError(f"{self} is a {type(target).__name__}. Name a class or a function.")
        return target

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _resolve(module: str, name: str) -> Any:
    """The module may be the one that is calling us. Importing it would run it again, or wait for it to end."""
    if module in sys.modules:
        return attrgetter(name)(sys.modules[module])
    spec, script = importlib.util.find_spec(module), getattr(sys.modules["__main__"], "__file__", None)
    if spec and spec.origin and script and Path(spec.origin).resolve() == Path(script).resolve():
        with suppress(AttributeError):  # The script may define it further down.
            return attrgetter(name)(sys.modules["__main__"])
    return attrgetter(name)(importlib.import_module(module))


def as_plugin(name: str, value: object) -> Plugin | None:
    """What a command gives for the setting `name`: `MODULE:NAME`, the class or function itself, or none."""
    if value is None or isinstance(value, Plugin):
        return value
    if isinstance(value, str) and value.strip().lower() == "none":
        return None
    if isinstance(value, str):
        plugin = Plugin(value)
    elif callable(value) and not (name == "model_class" and hasattr(value, "_parameters")):
        plugin = Plugin(_name_of(value))
        plugin.target = value
    else:
        raise UserError(f"{flag(name)} is a {type(value).__name__} object. Give a class, a function or MODULE:NAME.")
    return None if name == "model_class" and plugin in STOCK_MODEL_NAMES else plugin


def as_sources(name: str, value: object) -> object:
    """What a command gives for one of `SOURCE_SETTINGS`, with a `Plugin` for each text, function and dict of tasks."""
    if not (isinstance(value, list | tuple | str | Mapping) or callable(value)):
        return value
    return tuple(_as_source(name, each) for each in (value if isinstance(value, list | tuple) else [value]))


def _as_source(name: str, value: object) -> object:
    if not (isinstance(value, Mapping) or callable(value)):
        return Plugin(value) if type(value) is str else value
    if callable(value) and name != "train_data":
        raise UserError(f"{name} needs fixed tasks, not a function. Call it for each task, and give {{id: task}}.")
    plugin = Plugin(_name_of(value).partition("(")[0] if callable(value) else IN_MEMORY)
    plugin.target = value
    return plugin


def _name_of(target: Any) -> str:
    """A partial's arguments are part of its name, since the same class with others is another model."""
    if isinstance(target, partial):
        arguments = [*map(repr, target.args), *(f"{key}={value!r}" for key, value in sorted(target.keywords.items()))]
        return f"{_name_of(target.func)}({re.sub(r' at 0x[0-9a-f]+', '', ', '.join(arguments))})"
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}"


def as_given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values from the command, whose names may be imported."""
    readers = dict.fromkeys(PLUGIN_GROUPS, as_plugin) | dict.fromkeys(SOURCE_SETTINGS, as_sources)
    return {name: readers[name](name, value) if name in readers else value for name, value in values.items()}


def as_recorded(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values from a checkpoint, whose names may not."""
    sources = {name: tuple(map(str, values[name])) for name in SOURCE_SETTINGS if name in values}
    return {name: str(value) if isinstance(value, Plugin) else value for name, value in values.items()} | sources


def load_plugin(name: str, value: str) -> Any:
    """The object for `value` of the setting `name`."""
    if not isinstance(value, Plugin):
        raise _not_given({name: value})
    return value.target


def require_plugins(saved: Settings | None, settings: Settings, needed: Iterable[str] = PLUGIN_GROUPS) -> None:
    """Import the `needed` ones now. Refuse one that only the checkpoint names, and another model class."""
    values = {name: getattr(getattr(settings, PLUGIN_GROUPS[name]), name) for name in needed}
    if missing := {name: value for name, value in values.items() if value and not isinstance(value, Plugin)}:
        raise _not_given(missing)
    targets = {name: load_plugin(name, value) for name, value in values.items() if value}
    given = [settings.model.model_class, *([_name_of(targets["model_class"])] if "model_class" in targets else [])]
    if saved is not None and _without_module(saved.model.model_class) not in map(_without_module, given):
        trained, now = (each.model.model_class or "the stock model" for each in (saved, settings))
        raise UserError(f"the checkpoint's --model-class is {trained}, not {now}. Its weights fit only its own.")


def _without_module(name: str | None) -> str:
    """A class may move to another module, or out of a function."""
    return re.sub(r"^[^(]*[:.]", "", name or "")


def _not_given(recorded: Mapping[str, str]) -> UserError:
    flags = " ".join(f"{flag(name)} {value}" for name, value in recorded.items())
    in_python = f"in Python pass {' and '.join(recorded)}"
    if all(IMPORTABLE.fullmatch(value) and not value.startswith("__main__:") for value in recorded.values()):
        remedy = f"Add `{flags}`, or {in_python}"
    else:
        remedy = f"It had {flags}. Put that code in a module and name it with the flags, or {in_python}"
    return UserError(f"the checkpoint was trained with code of your own, which it never imports by itself. {remedy}.")
