"""What a command line asks for, and how that combines with the defaults or with a saved run."""

import io
import json
import logging
import re
import sys
import tomllib
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib import resources
from typing import Any, TypeVar

import tyro

from arcring.config.plugins import as_given
from arcring.config.settings import LaunchSettings, Settings
from arcring.config.values import GROUP_OF, Values, build, check_values, flatten, without_launch
from arcring.errors import UserError
from arcring.files import user_path

logger = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 1
MAX_FILE_BYTES = 1 << 20
LENGTHS = ("steps", "train_minutes", "train_tokens", "epochs")  # Each wins over those after it.
PRESETS = {
    file.name.removesuffix(".toml"): file
    for file in sorted(resources.files("arcring.presets").iterdir(), key=lambda file: file.name)
    if file.name.endswith(".toml")
}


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
        return build(_override(self.config_values, self.flags))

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
        return build(_override(_override(without_launch(flatten(saved)), news), self.flags))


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


def read_config(name: str) -> Values:
    """The values of a preset or a TOML file."""
    if name in PRESETS:
        return _parse_toml(PRESETS[name].read_text("utf-8"), f"preset {name}")
    try:
        with user_path(name).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(
            f"--config {name}: {error.strerror}. Give a TOML file, or one of the presets {', '.join(PRESETS)}."
        ) from None
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{name} is over {MAX_FILE_BYTES >> 20} MiB, which no settings file is. Check the path.")
    encoding = json.detect_encoding(content)  # It goes by the byte-order mark and the zero bytes, so it suits any text.
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = 1 + content.count(b"\n", 0, error.start)
        raise UserError(f"{name}: line {line} is not valid {encoding}. Save the file as UTF-8.") from None
    return _parse_toml(text, name)


def _parse_toml(text: str, origin: str) -> Values:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{origin} is not valid TOML: {error}{_explain_syntax(text, str(error))}.") from None
    except ValueError:
        raise UserError(f"{origin} holds a number with thousands of digits. Correct the file.") from None
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply. Write lines such as lr = 3e-4.") from None
    found = document.pop("format", FORMAT)
    if found != FORMAT:
        raise UserError(f"{origin} has format {found!r}, but this arcring reads format {FORMAT}. Upgrade arcring.")
    # Tables only group keys for the reader.
    items = [
        item for key, value in document.items() for item in (value.items() if type(value) is dict else [(key, value)])
    ]
    values = check_values(items, origin)
    if not values:
        logger.warning("%s holds no settings", origin)
    if "config" in values:
        raise UserError(f"{origin}: a settings file cannot name another. Remove `config` and copy the values.")
    try:
        build(values)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    return values


def _explain_syntax(text: str, message: str) -> str:
    """The line that the parser's message names, and what to do about it."""
    place = re.search(r"at line (\d+), column (\d+)", message)
    if place is None:
        return ". Write lines such as lr = 3e-4"
    line = text.split("\n")[int(place[1]) - 1]
    found = line[int(place[2]) - 1 :][:1]
    if found == "`":
        remedy = "Remove the Markdown code fence"
    elif not found.isascii():
        remedy = f"Replace the {unicodedata.name(found, 'odd character').lower()} by a plain one"
    elif "\\" in line:
        remedy = "Put text with backslashes in single quotes"
    else:
        remedy = 'Write lines such as lr = 3e-4, cpu_offload = false or optimizer = "muon"'
    return f" in {line[:80]!r}. {remedy}"
