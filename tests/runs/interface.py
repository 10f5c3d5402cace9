"""Read the public interface off the installed commands and objects, in the form of `fixtures/interface-*.json`."""

import inspect
import os
import pkgutil
import re
import sys
import tempfile
from pathlib import Path

from arcring.cli import main
from tests.ranks import CONTEXT

_FLAG_LINE = re.compile(r"│ (-.*?)(?=  |│)")


def flags_of(command):
    """{flag: its choices} for every flag that the command's parser lists."""
    with tempfile.NamedTemporaryFile() as file:
        process = CONTEXT.Process(target=_print_help, args=(command, file.name))
        process.start()
        process.join()
        text = Path(file.name).read_text()
    assert process.exitcode == 0, text
    flags = {}
    for line in _FLAG_LINE.findall(text):
        choices = {
            word
            for group in re.findall(r"\{(.*?)\}", line)
            for word in group.split(",")
            if word.islower() or word[0].isdigit()
        }
        flags |= dict.fromkeys(re.findall(r"(?<!\S)--[a-z][a-z0-9-]*", line), sorted(choices))
    return flags


def _print_help(command, path):
    os.dup2(os.open(path, os.O_WRONLY), 1)
    os.environ["COLUMNS"] = "100"
    main([*command.split(), "--help"])
    sys.stdout.flush()


def parameters_of(name):
    """[name, kind, default] for each parameter of a class or function. None for anything else, which must exist."""
    found = pkgutil.resolve_name(name)
    if not callable(found) or (inspect.isclass(found) and issubclass(found, Exception)):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(found).parameters.values()
    ]
