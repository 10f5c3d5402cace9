"""What a command asks for in flags and settings files, and how that combines with the defaults or a saved run."""

import io
import json
import logging
import os
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, Self, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

from arcring.config.plugins import as_given
from arcring.config.prompt import as_stored
from arcring.config.settings import LaunchSettings, Settings, check_limits, flag, require
from arcring.config.values import (
    GRID_SETTINGS,
    Values,
    build,
    build_groups,
    check_values,
    flatten,
    overridden,
    typed,
    without_launch,
)
from arcring.errors import UserError
from arcring.files import user_path

logger = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 1
MAX_FILE_BYTES = 1 << 20
PRESETS = {
    file.name.removesuffix(".toml"): file
    for file in sorted(resources.files("arcring.presets").iterdir(), key=lambda file: file.name)
    if file.name.endswith(".toml")
}
LENGTHS = ("steps", "train_minutes", "train_tokens", "epochs")  # Each wins over those after it.

_NONE = PrimitiveConstructorSpec(
    nargs=1,
    metavar="{none}",
    choices=("none", "None", "NONE"),
    instance_from_str=lambda words: None,
    is_instance=lambda value: value is None,
    str_from_instance=lambda value: ["none"],
)
_REGISTRY = ConstructorRegistry()
_REGISTRY.primitive_rule(lambda info: _NONE if info.type is type(None) else None)


@dataclass(frozen=True)
class Request:
    """The top two layers of settings. Rules between settings are checked only once all layers are merged."""

    flags: Values
    """Only the flags that the command names."""
    config_values: Values
    origins: Mapping[str, str] = field(default_factory=dict)
    """The preset or file that gives each of `config_values`: that of --config, or one that it extends."""

    @classmethod
    def parse(cls, argv: Sequence[str], quiet: bool = False) -> Self:
        return cls._with_config(as_given(only_named(flatten(parse_flags(Settings, "train", argv, quiet)), argv)))

    @classmethod
    def from_values(cls, values: Mapping[str, Any], origin: str) -> Self:
        """Keyword values in the place of flags. They are read like a settings file's, and may name a `config`."""
        return cls._with_config(check_values(values.items(), origin))

    @classmethod
    def _with_config(cls, flags: Values) -> Self:
        values, origins = ({}, {}) if flags.get("config") is None else read_config(flags["config"])
        return cls(with_portable_model(flags), with_portable_model(values), origins)

    @property
    def config(self) -> str | None:
        return self.flags.get("config")

    @property
    def launch(self) -> LaunchSettings:
        """The settings of this launch, which no saved run affects. Any value out of its range is refused here."""
        with self._naming_the_file():
            check_limits(self.config_values | self.flags)
            launch = build_groups(self.config_values | self.flags).launch
            if launch.json and not launch.dry_run:
                raise UserError("--json goes with --dry-run. A run's metrics are in metrics.jsonl in its folder.")
        return launch

    def fresh(self, inherited: Values | None = None) -> Settings:
        """The settings of a new run: the defaults, then `inherited`, then the file, then the flags."""
        is_pretrained = ((inherited or {}) | self.config_values | self.flags).get("pretrained")
        return self._merge((inherited or {}) | ({"dropout": 0.0} if is_pretrained else {}), self.config_values)

    def resumed(self, saved: Settings, saved_config: str | None, saved_config_values: Values) -> Settings:
        """The saved settings, then the file's lines that were edited since the run last read it, then the flags.

        A line that is as it was must not undo the run's earlier flags. The lines of a run's own preset, or of one that
        its file extends, never count as edited, though a later release may have tuned them.
        """
        values, lines = without_launch(flatten(saved)), without_launch(self.config_values)
        old_lines = {} if self.config is None else without_launch(saved_config_values)
        if self.config == saved_config:
            of_presets = {name: value for name, value in lines.items() if self.origins.get(name) in PRESETS}
            self._point_out_other_preset(of_presets, old_lines)
            old_lines |= of_presets
        edited = {name: value for name, value in lines.items() if (name, value) not in old_lines.items()}
        launch = {name: value for name, value in self.config_values.items() if name not in lines}
        # An equal value changes nothing, except that the file's name of a plugin may be imported.
        equal = {name: value for name, value in lines.items() if value == values[name]}
        taken = {name: value for name, value in (launch | equal | edited).items() if name not in LENGTHS}
        # The file's lengths act as one setting, so that a resumed run is as long as a new run of the file.
        has_new_length = edited.keys() & LENGTHS and _length(lines) != _length(old_lines)
        if has_new_length or _length(lines) == _length(values):
            taken |= {name: lines[name] for name in LENGTHS if name in lines}
        settings = self._merge(values, taken)
        deleted = {name: value for name, value in old_lines.items() if name not in lines | self.flags}
        self._point_out_idle_edits(edited, {} if saved_config in PRESETS else deleted, flatten(settings))
        return settings

    def _merge(self, lowest: Values, lines: Values) -> Settings:
        with self._naming_the_file():
            values = _override(_override(lowest, lines), self.flags)
            for name in (*GRID_SETTINGS, "sparse_task_updates") if values.get("pretrained") else ():
                if name in self.flags:
                    raise UserError(f"{flag(name)} shapes the grid model, so it cannot go with --pretrained.")
                values.pop(name, None)  # A preset for the grid model still gives its other settings.
            settings = build(values)
            if not settings.launch.eval_only:  # Only training draws a number of pairs.
                require(settings.episodes, "min_context_pairs", 0, settings.episodes.most_context_pairs + 1)
        return settings

    def _point_out_other_preset(self, of_presets: Values, old_lines: Values) -> None:
        changed = [name for name, value in of_presets.items() if (name, value) not in old_lines.items()]
        if (changed := [name for name in changed if name not in self.flags]) and self.config not in PRESETS:
            logger.warning(
                "%s now takes %s from the preset that it extends, but the run keeps its saved values. "
                "To change them, set them in the file.",
                *(self.config, ", ".join(changed)),
            )

    def _point_out_idle_edits(self, edited: Values, deleted: Values, values: Values) -> None:
        """Say which edits of the file do not have the effect that their author may expect."""
        for name, value in deleted.items():
            if _length(values) == (name, value) if name in LENGTHS else values[name] == value:
                logger.warning("%s no longer sets %s, so the run keeps its saved %r", self.config, name, value)
        for name in LENGTHS:
            if edited.get(name) is not None and (length := _length(values)) and length[0] != name:
                logger.warning("%s: the new %s has no effect, since the length is %s = %s", self.config, name, *length)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        """A message about a setting starts with its flag. Put the file's name first if the value came from there."""
        try:
            yield
        except UserError as error:
            for name in self.config_values.keys() - self.flags.keys():
                if str(error).startswith(f"{flag(name)} "):
                    origin = self.origins.get(name, self.config)
                    raise UserError(f"{self.config if origin in PRESETS else origin}: {error}") from None
            raise


def with_portable_model(values: Values) -> Values:
    """The command's values, such that a later one finds the same model and format from any folder, with no import."""
    changed = {"prompt_format": as_stored(values["prompt_format"])} if "prompt_format" in values else {}
    if (name := values.get("pretrained")) and user_path(name).exists():
        changed["pretrained"] = str(user_path(name).absolute())
    return values | changed


def _length(values: Values) -> tuple[str, float] | None:
    """The length that wins among `values`."""
    return next(((name, values[name]) for name in LENGTHS if values.get(name) is not None), None)


def _override(lower: Values, higher: Values) -> Values:
    """A length that `higher` gives replaces the one in `lower`, even if that one is of a kind that would win."""
    length = _length(higher)
    return overridden(lower | dict.fromkeys(LENGTHS[: LENGTHS.index(length[0])] if length else ()), higher)


def read_config(name: str, extended_by: Sequence[str] = ()) -> tuple[Values, dict[str, str]]:
    """The values of a preset or a TOML file over those of the one that it extends, and the origin of each."""
    document = _read_toml(name, f"{extended_by[-1]} extends" if extended_by else "--config")
    found = typed(document.pop("format", FORMAT), int, name, "format")
    if found != FORMAT:
        raise UserError(f"{name} has format {found!r}, but this arcring reads format {FORMAT}. Upgrade arcring.")
    base = typed(document.pop("extends", None), str | None, name, "extends")
    items: list[tuple[str, Any]] = []
    for key, value in document.items():  # Other tables only group keys for the reader.
        items += value.items() if type(value) is dict and key.replace("-", "_") != "model_args" else [(key, value)]
    if any(key.strip("- ").lower() in ("config", "extends") for key, _ in items):
        raise UserError(f'{name}: to build on a preset or another file, write extends = "NAME" above the first table.')
    values = check_values(items, name)
    if base is None:
        if not values:
            logger.warning("%s holds no settings", name)
        return values, dict.fromkeys(values, name)
    if base not in PRESETS:
        base = os.path.realpath(user_path(name).parent / user_path(base))
    if base in (chain := [*extended_by, name]):
        raise UserError(f"{' extends '.join([*chain, base])}, which is a circle. Remove one `extends`.")
    inherited, origins = read_config(base, chain)
    if _length(values):  # A length of any kind replaces the inherited one.
        inherited = {key: value for key, value in inherited.items() if key not in LENGTHS}
    merged = overridden(inherited, values) if "model_args" in values else inherited | values
    return merged, origins | dict.fromkeys(values, name)


def _read_toml(name: str, named_by: str) -> Values:
    try:
        with (PRESETS.get(name) or user_path(name)).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(
            f"{named_by} {name}: {error.strerror}. Give a TOML file, or one of the presets {', '.join(PRESETS)}."
        ) from None
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{name} is over {MAX_FILE_BYTES >> 20} MiB, which no settings file is. Check the path.")
    try:
        text = content.decode(json.detect_encoding(content))  # It goes by the first bytes, so it suits any text.
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        line = 1 + content.count(b"\n", 0, error.start)
        raise UserError(f"{name}: line {line} is not valid {error.encoding}. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid TOML: {error}.") from None


def parse_flags(options: type[T], command: str, argv: Sequence[str], quiet: bool = False) -> T:
    """Build the dataclass `options` from `argv`. A mistake prints one message, unless `quiet`, and exits with 2."""
    # tyro's own switch for quiet lets errors in values through.
    out, err = (io.StringIO(), io.StringIO()) if quiet else (sys.stdout, sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        return tyro.cli(
            options, prog=f"arcring {command}", args=list(argv), config=(tyro.conf.OmitArgPrefixes,), registry=_REGISTRY
        )


def only_named(values: Mapping[str, Any], argv: Sequence[str]) -> Values:
    """Those of `values` whose flag is in `argv`. The parser does not tell them from defaults."""
    named = {word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    return {name: value for name, value in values.items() if {name, f"no_{name}"} & named}
