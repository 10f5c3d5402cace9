"""Run commands inside ranks that are already started, on a few small tasks written for this project."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from arcring import cli


class Measurement(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def figures(self):
        assert self.status == 0, self.err
        return {figure["name"]: figure for figure in json.loads(self.out)["figures"]}


def toy_flags(folder):
    random = np.random.default_rng(0)

    def pair():
        return {side: random.integers(0, 10, random.integers(1, 6, 2)).tolist() for side in ("input", "output")}

    folder.mkdir(exist_ok=True)
    for number in range(6):
        task = {"train": [pair() for _ in range(1 + number % 3)], "test": [pair()]}
        (folder / f"task{number}.json").write_text(json.dumps(task))
    model = ["--config", "tiny", "--decoder-layers", "1", "--max-side", "5", "--threads", "1", "--device", "cpu"]
    return [*model, "--batch-size", "3", "--min-context-pairs", "0", "--train-data", str(folder), "--eval-data"]


def run(*argv):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with redirect_stdout(out), redirect_stderr(err), patch("signal.signal"):
        try:
            cli.main([str(word) for word in argv])
        except SystemExit as exit_:
            status = exit_.code
    return Measurement(status, out.getvalue(), err.getvalue())


def run_all(commands):
    return {name: run(*argv) for name, argv in commands.items()}
