"""What a command line asks for, and how that combines with the defaults or with a saved run."""

import io
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any, TypeVar

import tyro

from arcring.config.plugins import as_given
from arcring.config.reading import PRESETS, read_config
from arcring.config.settings import LaunchSettings, Settings, flag
from arcring.config.values import GROUP_OF, Values, build, check_values, flatten, without_launch
from arcring.errors import UserError

T = TypeVar("T")

LENGTHS = ("steps", "train_minutes", "train_tokens", "epochs")  # Each wins over those after it.


@dataclass(frozen=True)
class Request:
    flags: Values
    """Only the flags that the command names."""
    config_values: Values

    @classmethod
    def parse(cls, argv: Sequence[str], quiet: bool = False) -> "Request":
        parsed = parse_flags(Settings, "train", argv, quiet)
        config = parsed.launch.config
        return cls(as_given(only_named(flatten(parsed), argv)), {} if config is None else read_config(config))

    @classmethod
    def from_values(cls, values: Mapping[str, Any], origin: str) -> "Request":
        """Keyword values in the place of flags. They are read like a settings file's, and may name a `config`."""
        flags = check_values(values.items(), origin)
        return cls(flags, {} if flags.get("config") is None else read_config(flags["config"]))

    @property
    def launch(self) -> LaunchSettings:
        """The settings of this launch, which no saved run affects."""
        values = self.config_values | self.flags
        launch = LaunchSettings(**{name: value for name, value in values.items() if GROUP_OF[name] == "launch"})
        if launch.json and not launch.dry_run:
            raise UserError("--json goes with --dry-run. A run's metrics are in metrics.jsonl in its folder.")
        return launch

    @property
    def config(self) -> str | None:
        return self.flags.get("config")

    def fresh(self) -> Settings:
        """The settings of a new run: defaults, then the file, then flags."""
        return self._checked(_override(self.config_values, self.flags))

    def resumed(self, saved: Settings, saved_config: str | None, saved_config_values: Values) -> Settings:
        """A saved run's settings, with what this command names anew.

        What the file already said when the run was saved is not new, so it does not undo that run's flags. Nor is any
        value of the run's own preset, which a later release may tune.
        """
        same_preset = self.config == saved_config and self.config in PRESETS
        news = {
            name: value
            for name, value in self.config_values.items()
            if GROUP_OF[name] == "launch" or not (same_preset or (name, value) in saved_config_values.items())
        }
        return self._checked(_override(_override(without_launch(flatten(saved)), news), self.flags))

    def _checked(self, values: Values) -> Settings:
        try:
            return build(values)
        except UserError as error:
            # A message about a setting starts with its flag.
            from_file = tuple(f"{flag(name)} " for name in self.config_values if name not in self.flags)
            raise UserError(f"{self.config}: {error}" if str(error).startswith(from_file) else str(error)) from None


def parse_flags(options: type[T], command: str, argv: Sequence[str], quiet: bool = False) -> T:
    """Build the dataclass `options` from `argv`. A mistake prints one message, unless `quiet`, and exits with 2."""
    with _silenced(quiet):
        return tyro.cli(options, prog=f"arcring {command}", args=list(argv), config=(tyro.conf.OmitArgPrefixes,))


def only_named(values: Mapping[str, Any], argv: Sequence[str]) -> Values:
    """Those of `values` whose flag is in `argv`. The parser does not tell them from defaults."""
    named = {word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    return {name: value for name, value in values.items() if {name, f"no_{name}"} & named}


@contextmanager
def _silenced(quiet: bool) -> Iterator[None]:
    """Keep the parser quiet on all ranks but one. tyro's own switch for that lets errors in values through."""
    out, err = (io.StringIO(), io.StringIO()) if quiet else (sys.stdout, sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        yield


def _override(lower: Mapping[str, Any], higher: Mapping[str, Any]) -> Values:
    """A length that `higher` gives replaces the one in `lower`, even if that one is of a kind that would win."""
    values = dict(lower)
    for place, name in enumerate(LENGTHS):
        if higher.get(name) is not None:
            values |= dict.fromkeys(LENGTHS[:place])
    return values | dict(higher)
