"""What a command asks for, and how that combines with the defaults or with a saved run."""

import io
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

from arcring.config.plugins import as_given
from arcring.config.reading import PRESETS, read_config
from arcring.config.settings import LaunchSettings, Settings, check_limits, flag, require
from arcring.config.values import Values, build, build_groups, check_values, flatten, without_launch
from arcring.errors import UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")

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

    @classmethod
    def parse(cls, argv: Sequence[str], quiet: bool = False) -> Self:
        return cls._with_config(as_given(only_named(flatten(parse_flags(Settings, "train", argv, quiet)), argv)))

    @classmethod
    def from_values(cls, values: Mapping[str, Any], origin: str) -> Self:
        """Keyword values in the place of flags. They are read like a settings file's, and may name a `config`."""
        return cls._with_config(check_values(values.items(), origin))

    @classmethod
    def _with_config(cls, flags: Values) -> Self:
        return cls(flags, {} if flags.get("config") is None else read_config(flags["config"]))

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
        return self._merge(inherited or {}, self.config_values)

    def resumed(self, saved: Settings, saved_config: str | None, saved_config_values: Values) -> Settings:
        """The saved settings, then the file's lines that were edited since the run last read it, then the flags.

        A line that is as it was must not undo the run's earlier flags. A run's own preset never counts as edited,
        though a later release may have tuned it.
        """
        values, lines = without_launch(flatten(saved)), without_launch(self.config_values)
        own_preset = self.config == saved_config and self.config in PRESETS
        old_lines = lines if own_preset or self.config is None else without_launch(saved_config_values)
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
            settings = build(_override(_override(lowest, lines), self.flags))
            if not settings.launch.eval_only:  # Only training draws a number of pairs.
                require(settings.episodes, "min_context_pairs", 0, settings.episodes.most_context_pairs + 1)
        return settings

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
            if str(error).startswith(tuple(f"{flag(name)} " for name in self.config_values.keys() - self.flags.keys())):
                raise UserError(f"{self.config}: {error}") from None
            raise


def _length(values: Values) -> tuple[str, float] | None:
    """The length that wins among `values`."""
    return next(((name, values[name]) for name in LENGTHS if values.get(name) is not None), None)


def _override(lower: Values, higher: Values) -> Values:
    """A length that `higher` gives replaces the one in `lower`, even if that one is of a kind that would win."""
    length = _length(higher)
    return lower | dict.fromkeys(LENGTHS[: LENGTHS.index(length[0])] if length else ()) | higher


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
