"""The manual's examples work. `sh`, `python` and `toml` blocks are run; `bash` blocks are too long, and are parsed."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from arcring.cli import COMMANDS
from arcring.config.request import Request
from tests.launch.commands import ENV, ROOT
from tests.pretrained.models import save_model
from tests.runs.jobs import PATIENCE, launch, write_tasks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("[cdl]*/README.md"))]
PRESETS = sorted(path.stem for path in (ROOT / "arcring/presets").glob("*.toml"))
SWEEP = """
if __name__ == "__main__":
    for model in (arcring.Transformer, Gated, Minimal):
        data = {"train_data": ["my-tasks"], "eval_data": [], "holdout": 1, "out_dir": f"runs/{model.__name__}"}
        print(model.__name__, arcring.fit(config="tiny", steps=4, model_class=model, **data).scores["eval"]["score"])
"""


def blocks(language, pages=PAGES):
    return [
        block for page in pages for block in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    ]


def commands(language, pages=PAGES):
    lines = [line for block in blocks(language, pages) for line in block.replace("\\\n", " ").splitlines()]
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def arguments_of(words):
    """What follows `arcring`, however the command starts it."""
    for place, word in enumerate(words):
        if word == "arcring" or word.startswith("arcring."):
            return word.split(".")[1:] + words[place + 1 :]
    return None


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A folder as the examples expect it, with a very short run in place of the demo."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "data", folder / "data")
    flags = ["--config", "demo", "--steps", 2, "--batch-size", 4, "--max-side", 10, "--eval-max-tasks", 2, "--views", 2]
    launch(*flags, "--device", "cpu", "--out-dir", folder / "checkpoints/demo")
    shutil.copy(folder / "checkpoints/demo/results/eval/submission.json", folder)
    for name in ("runs/a", "runs/b"):
        shutil.copytree(folder / "checkpoints/demo", folder / name, symlinks=True)
    tasks = {path.stem: json.loads(path.read_text()) for path in write_tasks(folder / "my-tasks", 2, 0).iterdir()}
    (folder / "test_challenges.json").write_text(json.dumps(tasks))
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks("sh", [page])], ids=lambda page: page.name)
def test_short_examples_run(page, checkout, tmp_path):
    with chdir(shutil.copytree(checkout, tmp_path / "checkout", symlinks=True)):
        if page.name == "extending.md":
            Path("mine.py").write_text("\n\n".join([*blocks("python", [page]), SWEEP]))
        for words in commands("sh", [page]):
            assert words[0] == "arcring"
            subprocess.run(words, env=ENV, check=True, timeout=PATIENCE)
        if page.name == "extending.md":
            sweep = subprocess.check_output([sys.executable, "mine.py"], env=ENV, text=True, timeout=PATIENCE)
            assert len(re.findall(r"^(Transformer|Gated|Minimal) ", sweep, re.M)) == 3
        elif page.name != "ring-attention.md":  # Its example runs on several ranks in the tests of attention.
            for block in blocks("python", [page]):
                exec(block, {})


def test_the_flags_of_long_examples_exist():
    examples = [arguments for words in commands("bash") if (arguments := arguments_of(words))]
    assert examples
    for name, *rest in examples:
        assert name in COMMANDS
        if name == "train":
            Request.parse(rest).fresh()


def test_every_flag_that_a_page_names_exists():
    source = "".join(path.read_text() for path in [*ROOT.glob("arcring/**/*.py"), *ROOT.glob("launch/*.sh")])
    known = set(re.findall(r"^    (\w+): ", source, re.M)) | {"help", "fetch", "kills"}
    of_other_programs = {"nproc_per_node", "nodes", "gpus_per_node", "time", "python_version"}
    for page in PAGES:
        named = {name.replace("-", "_") for name in re.findall(r"(?<![\w-])--(?:no-)?([a-z][\w-]+)", page.read_text())}
        assert not named - known - of_other_programs, page.name


def test_settings_files_parse(tmp_path):
    assert blocks("toml")
    for block in blocks("toml"):
        (tmp_path / "settings.toml").write_text(block)
        assert Request.parse(["--config", str(tmp_path / "settings.toml")]).fresh() != Request.parse([]).fresh()


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
        for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            assert not heading or f"# {heading.replace('-', ' ')}\n" in linked.read_text().lower(), (page.name, heading)


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_is_documented_and_trains_at_toy_size(preset, tmp_path):
    assert f"`{preset}`" in (ROOT / "docs/presets.md").read_text()
    tasks = [write_tasks(tmp_path / name, 12, seed) for seed, name in enumerate(["train", "eval"])]
    toy = "--steps 2 --max-side 4 --no-compile --data-workers 0 --views 2 --eval-max-tasks 2 --device cpu"
    if preset.startswith("finetune"):
        toy += f" --pretrained {save_model(tmp_path / 'model', 'llama')} --batch-size 4 --ring-size 1"
    else:
        toy += " --encoder-layers 1 --decoder-layers 1 --width 16 --heads 1 --feed-forward-width 16"
    data = ["--train-data", tasks[0], "--eval-data", tasks[1]]
    warnings = launch("--config", preset, *toy.split(), *data, "--out-dir", tmp_path / "run").err.splitlines()
    assert bool(warnings) == preset.startswith("finetune") and all("model saw before" in line for line in warnings)
    assert json.loads((tmp_path / "run/results/eval/scores.json").read_text())["tasks"] == 2
