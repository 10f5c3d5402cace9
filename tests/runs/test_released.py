"""What a release stored still opens and means the same. Never regenerate a fixture.

Each folder has a run that was stopped on two ranks, an export, and in `expected.json` what the release that wrote them
went on to compute.

- `format-1`: the tiny preset, stopped in the middle of its third step. The export has every grid feature and every
  per-task weight.
- `format-1-cpu`: the cpu preset with narrower layers and fewer tasks, stopped at step 85 of 113, and its export. The
  stored answers do not change when the weights are perturbed by 2e-5 of their size.
"""

import shutil
from pathlib import Path

import pytest

import arcring
from arcring import Solver
from tests.runs.jobs import ending, launch, lines, read_json

FIXTURES = Path(__file__).parent / "fixtures"
TINY, CPU = FIXTURES / "format-1", FIXTURES / "format-1-cpu"


@pytest.mark.parametrize(
    ("fixture", "flags", "ranks"),
    [(TINY, [], 1), (CPU, ["--config", "cpu"], 1), (CPU, [], 2)],
    ids=["tiny", "cpu", "cpu-2"],
)
def test_a_released_checkpoint_resumes_to_the_same_losses(fixture, flags, ranks, run):
    launch(*flags, "--out-dir", shutil.copytree(fixture / "run", run), "--device", "cpu", ranks=ranks)
    released = read_json(fixture / "expected.json")["resumed"]
    assert ending(run) == ("finished", released[-1]["step"])
    logged = {(line["kind"], line["step"]): line for line in lines(run)}
    for expected in released:
        line = logged[expected["kind"], expected["step"]]
        assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("fixture", [TINY, CPU], ids=["tiny", "cpu"])
def test_a_released_export_gives_the_same_loss(fixture, run):
    launch("--eval-only", "--checkpoint", fixture / "export", "--out-dir", run, "--device", "cpu")
    loss = read_json(run / "results/eval/scores.json")["validation"]["loss"]
    assert loss == pytest.approx(read_json(fixture / "expected.json")["export"]["loss"], abs=1e-4)


def test_a_released_export_gives_the_same_answers():
    expected = read_json(TINY / "expected.json")["export"]["submission"]
    assert Solver(TINY / "export", device="cpu").solve("arc1:eval@max_side=4") == expected


@pytest.mark.parametrize("source", ["export", "run"])
def test_released_weights_give_the_same_answers_with_rescoring_and_adaptation(source):
    solver = Solver(CPU / source, device="cpu")
    for case in read_json(CPU / "expected.json")["export"]["answers"]:
        settings = case["settings"] | {"adapt_embedding_lr_scale": 3.0}  # The run's, which that release took.
        assert solver.solve(case["tasks"], **settings) == case["submission"], case["settings"]


def test_released_keywords_of_solve_are_still_accepted():
    settings = {"views": 2, "rescore_views": 1, "rescore_candidates": 2, "generate_tokens": 500, "context_pairs": 1}
    settings |= {"adapt_steps": 1, "adapt_lr": 1e-3, "adapt_batch_size": 2, "adapt_tasks": 2}
    task = {"train": [{"input": [[1]], "output": [[2]]}] * 2, "test": [{"input": [[3]]}]}
    solver = Solver(TINY / "export", device="cpu", precision="float32", use_ema=None)
    assert solver.solve({"a": task}, **settings)["a"][0].keys() == {"attempt_1", "attempt_2"}
    assert issubclass(arcring.UserError, arcring.ArcringError)
