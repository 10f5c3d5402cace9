"""Flags from dataclasses, the same way for every subcommand."""

from collections.abc import Sequence
from typing import TypeVar

import tyro

T = TypeVar("T")


def parse(options: type[T], command: str, argv: Sequence[str]) -> T:
    """Build `options` from `argv`. A mistake prints one message and exits with status 2."""
    return tyro.cli(options, prog=f"arcring {command}", args=list(argv), config=(tyro.conf.OmitArgPrefixes,))
