"""What a release stored still opens and means the same. The fixtures are never made again.

`run` is the tiny preset, stopped on two ranks in the middle of its third step. `export` has every cue and every
per-task weight. `expected.json` has what the release that wrote them went on to compute.
"""

import shutil
from pathlib import Path

import pytest

from arcring import Solver
from tests.runs.jobs import ending, launch, lines, read_json

FORMATS = sorted((Path(__file__).parent / "fixtures").iterdir())
each_format = pytest.mark.parametrize("fixture", FORMATS, ids=lambda path: path.name)


@each_format
def test_a_released_checkpoint_resumes_to_the_same_losses(fixture, run):
    launch("--out-dir", shutil.copytree(fixture / "run", run), "--device", "cpu")
    assert ending(run) == ("finished", 6)
    logged = {(line["kind"], line["step"]): line for line in lines(run)}
    for expected in read_json(fixture / "expected.json")["resumed"]:
        line = logged[expected["kind"], expected["step"]]
        assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@each_format
def test_a_released_export_gives_the_same_loss_and_answers(fixture, run):
    expected = read_json(fixture / "expected.json")["export"]
    launch("--eval-only", "--checkpoint", fixture / "export", "--out-dir", run, "--device", "cpu")
    assert read_json(run / "results/eval/scores.json")["validation"]["loss"] == pytest.approx(
        expected["loss"], abs=1e-4
    )
    assert Solver(fixture / "export", device="cpu").solve("arc1:eval@max_side=4") == expected["submission"]
