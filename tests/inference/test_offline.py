"""The manual's recipe for a notebook with no network."""

import json
import shutil
import subprocess

from arcring.cli import main as arcring
from arcring.tasks.submission import read_submission
from tests.inference.trained import swap_task
from tests.launch.commands import ENV, ROOT
from tests.pretrained.models import save_model
from tests.runs.jobs import launch
from tests.test_docs import blocks


def test_an_export_and_a_wheel_give_a_submission_with_no_index(tmp_path, monkeypatch):
    recipe = "".join(block for block in blocks("bash", [ROOT / "docs/solving.md"]) if "offline/" in block)
    export, wheel, *_downloads, install, limit, solve = recipe.replace("\\\n", " ").splitlines()
    clone, notebook = tmp_path / "clone", tmp_path / "notebook"
    shutil.copytree(ROOT / "arcring", clone / "arcring", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    flags = [
        "--config",
        "tiny",
        "--steps",
        "1",
        "--max-side",
        "3",
        "--eval-data",
        "--train-data",
        "arc1:train@max_side=3",
        "--device",
        "cpu",
    ]
    launch(*flags, "--pretrained", save_model(tmp_path / "base", "llama"), "--out-dir", clone / "runs/finetune")

    def shell(line, folder, **variables):
        env = ENV | {"PIP_NO_INDEX": "1", "PYTHONPATH": str(notebook / "site")} | variables
        return subprocess.check_output(line, shell=True, cwd=folder, env=env, text=True, timeout=300)

    monkeypatch.chdir(clone)
    arcring(export.split()[1:])
    shell(f"{wheel} --no-build-isolation", clone)
    shutil.copytree(clone / "offline", notebook / "offline")
    (notebook / "test_challenges.json").write_text(json.dumps({"new": swap_task(1, 4, seed=0)}))
    # The dependencies are this environment's, which must stay as it is.
    shell(f"{install} --no-deps --no-compile --target site", notebook)
    assert shell("python -c 'import arcring; print(arcring.__file__)'", notebook).startswith(str(notebook / "site"))
    limits = [int(shell(f"{limit}; echo $limit", notebook, KAGGLE_IS_COMPETITION_RERUN=value)) for value in ("", "1")]
    assert limits[0] < 600 < limits[1]
    for on_kaggle, here in {"node gpu": "node 1 --standalone", "cuda": "cpu", "auto": "2"}.items():
        assert on_kaggle in solve
        solve = solve.replace(on_kaggle, here)
    output = shell(f"{limit}; {solve}", notebook, HF_HUB_OFFLINE="1")
    assert "Adapted 1 of 1 task, with 2 steps each. Searched 1 of 1 task under 16 views. Rescored 1 of 1" in output
    assert len(read_submission(notebook / "submission.json")["new"]) == 2
