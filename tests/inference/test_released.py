"""Work that release 0.1.0 was stopped in goes on from its journal. Never regenerate the fixture.

It has the journals of a solve and of an --eval-only, each with 8 of 24 results, and that release's finished submission.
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
    assert "Resuming after 8 of 24" in subprocess.run(argv, capture_output=True, text=True, timeout=120).stdout
    assert read_json(stopped / "submission.json") == read_json(stopped / "expected.json")


def test_a_released_evaluation_goes_on(stopped):
    out = launch("--eval-only", *FLAGS, "--eval-data", TASKS, "--out-dir", stopped).out
    assert "answer 8/24" in out and "answer 0/24" not in out
    assert read_json(stopped / "results/eval/submission.json") == read_json(stopped / "expected.json")
