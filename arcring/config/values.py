"""Settings as flat `{name: value}` mappings: the form in which files and checkpoints hold them."""

import dataclasses
import difflib
import os
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, Literal, SupportsInt

from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

from arcring.config.plugins import PLUGIN_GROUPS, SOURCE_SETTINGS, as_plugin, as_sources
from arcring.config.prompt import as_stored
from arcring.config.settings import ModelSettings, Settings, as_toml, flag
from arcring.errors import UserError

Values = dict[str, Any]

GROUPS: dict[str, type] = typing.get_type_hints(Settings)
TYPES = {name: hint for group in GROUPS.values() for name, hint in typing.get_type_hints(group).items()}
GROUP_OF = {field.name: name for name, group in GROUPS.items() for field in dataclasses.fields(group)}
PRETRAINED_SETTINGS = ("pretrained", "prompt_format", "lora_rank", "lora_alpha")
GRID_SETTINGS = [name for name in vars(ModelSettings()) if name not in (*PRETRAINED_SETTINGS, "max_side")]
"""Those that shape the grid model."""
# What other tools call these settings.
_USUAL_NAMES = {
    "learning_rate": "lr",
    **dict.fromkeys(["num_epochs", "max_epochs", "num_train_epochs"], "epochs"),
    **dict.fromkeys(["max_steps", "max_iters"], "steps"),
    "output_dir": "out_dir",
    "num_workers": "data_workers",
    "model": "model_class",
    "gradient_accumulation_steps": "grad_accum",
    "max_grad_norm": "grad_clip",
    **dict.fromkeys(["hidden_size", "d_model"], "width"),
}
_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): '"none"'}


def flatten(settings: Settings) -> Values:
    return {name: getattr(getattr(settings, group), name) for name, group in GROUP_OF.items()}


def build_groups(values: Mapping[str, Any]) -> Settings:
    """The defaults, overridden by `values`. Each value is checked only by itself."""
    return Settings(
        **{
            name: group(**{key: value for key, value in values.items() if GROUP_OF[key] == name})
            for name, group in GROUPS.items()
        }
    )


def build(values: Mapping[str, Any]) -> Settings:
    """As `build_groups`, with the rules between settings. Those hold only once every layer is in `values`."""
    settings = build_groups(values)
    model = settings.model
    for name in ("task_modulation", "task_gates", "upright_share"):
        if getattr(model, name) and not model.task_embedding:
            raise UserError(f"{flag(name)} needs --task-embedding. Turn both on, or both off.")
    if settings.optim.sparse_task_updates and not model.task_embedding:
        raise UserError("--sparse-task-updates needs --task-embedding. Turn both on, or both off.")
    for name in ("prompt_format", "lora_rank"):
        if getattr(model, name) and model.pretrained is None:
            raise UserError(f"{flag(name)} needs --pretrained. Name a model, or leave it out.")
    if model.lora_alpha and not model.lora_rank:
        raise UserError("--lora-alpha needs --lora-rank. Give both, or neither.")
    if model.model_args and model.model_class is None:
        raise UserError("--model-args are the arguments of a --model-class, and the stock model takes none.")
    if model.copy_head and not (model.neighbours or model.reflections or model.objects):
        raise UserError(
            "--copy-head has no features to copy. Add --neighbours, --reflections or --objects, or turn it off."
        )
    if model.copy_init and min(model.width, model.head_dim) < 10:
        raise UserError("--copy-init needs a channel for each colour. Raise --width and --head-dim to 10 or more.")
    return settings


def overridden(lower: Values, higher: Values) -> Values:
    """A layer of settings over another. --model-args replaces only the keys that it names."""
    return lower | higher | {"model_args": (*lower.get("model_args", ()), *higher.get("model_args", ()))}


def without_launch(values: Mapping[str, Any]) -> Values:
    return {name: value for name, value in values.items() if GROUP_OF[name] != "launch"}


def check_values(items: Iterable[tuple[str, Any]], origin: str) -> Values:
    """Give each key its field's spelling and each value its field's type, or say what is wrong in `origin`."""
    values: Values = {}
    for key, value in items:
        name = key.strip().lstrip("-").replace("-", "_").lower()
        if name not in TYPES:
            close = difflib.get_close_matches(name, [*TYPES, *_USUAL_NAMES], n=1)
            meant = [_USUAL_NAMES.get(each, each) for each in close]
            remedy = f"Did you mean {meant[0]!r}?" if meant else "See `arcring train --help`."
            raise UserError(f"{origin}: there is no setting {key!r}. {remedy}")
        if name in values:
            raise UserError(f"{origin}: {name} is set twice. Remove one.")
        if name == "model_args" and isinstance(value, Mapping):
            value = [f"{keyword}={as_toml(each)}" for keyword, each in value.items()]
        value = as_sources(name, value) if name in SOURCE_SETTINGS else value
        if name == "prompt_format" and callable(value):
            value = as_stored(value)
        values[name] = as_plugin(name, value) if name in PLUGIN_GROUPS else typed(value, TYPES[name], origin, key)
    return values


def typed(value: Any, hint: Any, origin: str, key: str) -> Any:
    """The first reading of `value` that has the type `hint`."""
    with suppress(OverflowError):
        for reading in _readings(value, hint):
            with suppress(TypeCheckError):
                return check_type(reading, hint, collection_check_strategy=CollectionCheckStrategy.ALL_ITEMS)
    raise UserError(f"{origin}: {key} is {value!r}, but must be {_describe(hint)}.")


def _readings(value: Any, hint: Any) -> list[Any]:
    """What a value may mean: 3.0 is 3, a word's case is free, one source is a list, and TOML's null is "none"."""
    if isinstance(value, bool):  # To Python it is also a number.
        return [value] if hint is bool else []
    if isinstance(value, Real) and float in (hint, *typing.get_args(hint)):
        return [float(value)]
    if isinstance(value, SupportsInt) and isinstance(value, Real):
        return [] if value % 1 else [int(value)]
    if isinstance(value, list | tuple):
        return [tuple(os.fspath(item) if isinstance(item, os.PathLike) else item for item in value)]
    if isinstance(value, os.PathLike):
        return [os.fspath(value), (os.fspath(value),)]
    if isinstance(value, str):
        word = value.strip().lower()
        return [None if word == "none" else value, value, word, (value,)]
    return [value]


def _describe(hint: Any) -> str:
    kind, parts = typing.get_origin(hint), typing.get_args(hint)
    if kind is Literal:
        return " or ".join(f'"{part}"' for part in parts)
    if kind is tuple:
        return "a list of texts"
    return " or ".join(map(_describe, parts)) if parts else _DESCRIPTIONS[hint]
