"""Work that release 0.1.0 was stopped in ends with that release's answers. Never regenerate the fixture.

It has the journals of a solve and of an --eval-only, whose work is done again, and that release's finished submission.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs.jobs import launch, read_json

EXPORT = Path(__file__).parents[1] / "runs/fixtures/format-1-cpu/export"
FLAGS = [f"--checkpoint={EXPORT}", "--views=4", "--rescore-views=2", "--device=cpu"]
TASKS = "arc1:eval@max_side=4"


@pytest.fixture
def stopped(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fixtures/stopped", tmp_path / "stopped")


def test_a_released_solve_goes_on(stopped):
    argv = [
        sys.executable,
        "-m",
        "arcring.solve",
        *FLAGS,
        "--tasks",
        TASKS,
        "--submission",
        stopped / "submission.json",
    ]
    subprocess.run(argv, check=True, timeout=120)
    assert read_json(stopped / "submission.json") == read_json(stopped / "expected.json")


def test_a_released_evaluation_goes_on(stopped):
    launch("--eval-only", *FLAGS, "--eval-data", TASKS, "--out-dir", stopped)
    assert read_json(stopped / "results/eval/submission.json") == read_json(stopped / "expected.json")
