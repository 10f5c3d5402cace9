"""The user's own code in the settings: a model class, a loss and an augmentation, each named `MODULE:NAME`.

A name that the command gives is a `Plugin`, which can import its object. A name that a checkpoint records is a plain
string, which cannot. So opening a checkpoint never runs code.
"""

import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from arcring.config.settings import Settings, flag
from arcring.errors import UserError

PLUGIN_GROUPS = {"model_class": "model", "loss": "training", "augment": "episodes"}
STOCK_MODEL_NAMES = ("arcring:Transformer", "arcring.model.transformer:Transformer")


class Plugin(str):
    """A name with the right to import what it names."""

    @cached_property
    def target(self) -> Any:
        folder = str(Path.cwd())
        if folder not in sys.path:  # Python adds it for `python -m`, but not for the `arcring` command.
            sys.path.append(folder)
        try:
            target = pkgutil.resolve_name(self)
        except (ImportError, AttributeError, SyntaxError) as error:
            raise UserError(
                f"cannot import {self}: {error}. MODULE must be installed, on PYTHONPATH or in the working folder."
            ) from None
        if not callable(target):
            raise UserError(f"{self} is a {type(target).__name__}. Name a class or a function.")
        return target

    def __deepcopy__(self, memo: object) -> Self:
        return self


def as_plugin(name: str, value: object) -> Plugin | None:
    """What a command gives for the setting `name`: `MODULE:NAME`, the class or function itself, or none."""
    if value is None or isinstance(value, Plugin):
        return value
    if isinstance(value, str) and value.strip().lower() == "none":
        return None
    if callable(value):
        named = getattr(value, "func", value)  # A functools.partial goes by its function's name.
        named = named if hasattr(named, "__qualname__") else type(named)
        plugin = Plugin(f"{named.__module__}:{named.__qualname__}")
        plugin.target = value
        is_stock = plugin in STOCK_MODEL_NAMES and named is value
    elif isinstance(value, str) and re.fullmatch(r"(?!\d)\w+(\.(?!\d)\w+)*:(?!\d)\w+(\.(?!\d)\w+)*", value):
        plugin = Plugin(value)
        is_stock = plugin in STOCK_MODEL_NAMES
    else:
        raise UserError(f"{flag(name)} is {value!r}, but must be MODULE:NAME, such as my_code:Mine for my_code.py.")
    return None if is_stock and name == "model_class" else plugin


def as_given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values from the command, whose names may be imported."""
    return {name: as_plugin(name, value) if name in PLUGIN_GROUPS else value for name, value in values.items()}


def as_recorded(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values from a checkpoint, whose names may not."""
    return {name: str(value) if isinstance(value, Plugin) else value for name, value in values.items()}


def load_plugin(name: str, value: str) -> Any:
    """The object for `value` of the setting `name`."""
    if not isinstance(value, Plugin):
        raise UserError(
            f"the checkpoint was trained with {flag(name)} {value}, and a checkpoint never imports code by itself. "
            f"Add `{flag(name)} {value}`, or in Python pass {name}=."
        )
    return value.target


def require_plugins(saved: Settings | None, settings: Settings, needed: Iterable[str] = PLUGIN_GROUPS) -> None:
    """Import the `needed` ones now. Refuse one that only the checkpoint names, and another model class."""
    values = {name: getattr(getattr(settings, PLUGIN_GROUPS[name]), name) for name in needed}
    if missing := {name: value for name, value in values.items() if value and not isinstance(value, Plugin)}:
        flags = " ".join(f"{flag(name)} {value}" for name, value in missing.items())
        raise UserError(
            f"the checkpoint was trained with code of your own, and a checkpoint never imports code by itself. "
            f"Add `{flags}`, or in Python pass {' and '.join(missing)}."
        )
    if saved is not None and _class_name(saved) != _class_name(settings):  # A class may move to another module.
        trained, given = (each.model.model_class or "the stock model" for each in (saved, settings))
        raise UserError(f"the checkpoint's --model-class is {trained}, not {given}. Its weights fit only its own.")
    for name, value in values.items():
        if value:
            load_plugin(name, value)


def _class_name(settings: Settings) -> str:
    return re.split("[:.]", settings.model.model_class or "")[-1]
