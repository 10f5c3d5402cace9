"""Reading presets and settings files."""

import json
import logging
import tomllib
from importlib import resources

from arcring.config.values import Values, check_values, typed
from arcring.errors import UserError
from arcring.files import user_path

logger = logging.getLogger(__name__)

FORMAT = 1
MAX_FILE_BYTES = 1 << 20
PRESETS = {
    file.name.removesuffix(".toml"): file
    for file in sorted(resources.files("arcring.presets").iterdir(), key=lambda file: file.name)
    if file.name.endswith(".toml")
}


def read_config(name: str) -> Values:
    """The values of a preset or a TOML file, each of its setting's type."""
    document = _read_toml(name)
    found = typed(document.pop("format", FORMAT), int, name, "format")
    if found != FORMAT:
        raise UserError(f"{name} has format {found!r}, but this arcring reads format {FORMAT}. Upgrade arcring.")
    # Tables only group keys for the reader.
    items = [
        item for key, value in document.items() for item in (value.items() if type(value) is dict else [(key, value)])
    ]
    values = check_values(items, name)
    if not values:
        logger.warning("%s holds no settings", name)
    if "config" in values:
        raise UserError(f"{name}: a settings file cannot name another. Remove `config` and copy the values.")
    return values


def _read_toml(name: str) -> Values:
    try:
        with (PRESETS.get(name) or user_path(name)).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(
            f"--config {name}: {error.strerror}. Give a TOML file, or one of the presets {', '.join(PRESETS)}."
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
