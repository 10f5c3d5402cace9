"""A user's model, loss and augmentation go through a run's whole life, and a checkpoint never imports them."""

import shutil
import sys
from functools import partial

import pytest
import torch
from torch import nn

from arcring import Solver, Transformer, UserError, fit
from arcring.cli import main
from arcring.telemetry.records import read_records
from tests import own_code
from tests.runs.jobs import assert_same_run, launch, lines, read_json, refused, signal_in, tensors

MODELS = ("Everything", "ForwardOnly")
LOSS, AUGMENT = ["--loss", "tests.own_code:with_z_loss"], ["--augment", "tests.own_code:border"]
RECIPE = (
    "--steps 4 --grad-accum 2 --max-side 6 --optimizer normuon --ema-decay 0.9 --task-embedding --upright-share 0.3"
)
RECIPE += " --fsdp-unit-size 1 --eval-freq 9 --test-epochs 9 --views 4 --rescore-views 2 --save-freq 0"


def names(model):
    return ["--model-class", f"tests.own_code:{model}", *LOSS, *AUGMENT]


@pytest.fixture(scope="module", params=MODELS)
def trained(request, tiny, tmp_path_factory):
    """The model's name, its flags, and an unbroken run on two ranks."""
    run, flags = tmp_path_factory.mktemp(request.param), [*tiny, *RECIPE.split(), *names(request.param)]
    launch(*flags, "--out-dir", run, ranks=2)
    return request.param, flags, run


def test_it_resumes_within_a_step_at_the_same_size_and_at_another(trained, run, tmp_path):
    _, flags, unbroken = trained
    launch(*flags, "--out-dir", run, ranks=2, hooks=[signal_in(4)])
    other = shutil.copytree(run, tmp_path / "other", symlinks=True)
    launch(*flags, "--out-dir", run, ranks=2)
    assert_same_run(run, unbroken)
    launch(*flags, "--out-dir", other, ranks=3)
    for kind in ("train", "validation"):
        losses = [[line["loss"] for line in lines(each, kind)] for each in (other, unbroken)]
        assert losses[0] == pytest.approx(losses[1], abs=1e-3)


def test_the_terms_of_the_loss_are_logged_and_add_up(trained):
    records = [line for line in read_records(trained[2] / "metrics.jsonl") if "loss" in line]
    assert {line["kind"] for line in records} == {"train", "epoch", "validation"}
    for line in records:
        assert line["loss_z"] > 0 and line["loss"] == pytest.approx(line["loss_cross_entropy"] + line["loss_z"])


@pytest.mark.parametrize("trained", ["Everything"], indirect=True)
def test_each_kind_of_tensor_gets_its_own_treatment(trained):
    saved, name = tensors(trained[2]), "decoder.0.feed_forward"
    assert saved[f"model.{name}.calls"] == 6  # Two epochs of three micro-batches.
    assert saved[f"model.{name}.scale"] != 0.25 and set(saved[f"model.{name}.signs"].tolist()) == {-1, 1}
    assert f"ema.{name}.frozen" not in saved and f"model.{name}.ramp" not in saved
    assert saved[f"model.{name}.unused"] == pytest.approx(torch.full((2, 2), 7.0), rel=1e-3)
    assert saved["model.never_used.weight"] == pytest.approx(torch.full((1, 3), 0.5), rel=1e-3)
    assert f"optimizer.{name}.experts.0.weight.momentum" in saved and f"optimizer.{name}.conv.weight.exp_avg" in saved


def test_its_export_answers_as_the_run_did_and_adapts(trained, tmp_path):
    model, flags, run = trained
    tasks, export = flags[flags.index("--eval-data") + 1], tmp_path / "export"
    main(["export", str(run), str(export)])
    code = {"model_class": getattr(own_code, model), "augment": own_code.border}
    assert Solver(export, device="cpu", **code).solve(tasks) == read_json(run / "results/eval/submission.json")
    with pytest.raises(UserError, match=r"--loss tests\.own_code:with_z_loss"):
        Solver(export, device="cpu", **code).solve(tasks, adapt_steps=2)
    for precision in ("float32", "bfloat16"):
        solver = Solver(export, device="cpu", precision=precision, loss=own_code.with_z_loss, **code)
        assert len(solver.solve(tasks, adapt_steps=2, adapt_batch_size=2, views=2)) == 3


def test_it_starts_a_run_on_other_tasks_in_bfloat16(trained, run):
    model, flags, parent = trained
    tasks = flags[flags.index("--eval-data") + 1]
    changes = ["--train-data", tasks, "--eval-data", "--steps", 2, "--precision", "bfloat16", "--recompute"]
    launch(
        *flags, *changes, "block" if model == "Everything" else "none", "--init-from", parent, "--out-dir", run, ranks=2
    )
    assert not any(line["skipped"] for line in lines(run, "train"))


def test_no_command_takes_its_checkpoint_for_the_stock_model(trained, run, tmp_path):
    model, _, parent = trained
    shutil.copytree(parent, run, symlinks=True)
    wanted = f"--model-class tests.own_code:{model}"
    for flags in (["--steps", 9], ["--eval-only"], ["--dry-run"]):
        assert " ".join(names(model)) in refused("--out-dir", run, *flags)
    assert wanted in refused("--out-dir", tmp_path / "child", "--init-from", run)
    for other in ("none", "arcring:Transformer", "tests.own_code:SeesTheFuture"):
        assert f"tests.own_code:{model}" in refused("--out-dir", run, "--model-class", other, *LOSS, *AUGMENT)
    with pytest.raises(UserError, match=wanted):
        Solver(run)


def test_a_checkpoint_never_causes_an_import(tiny, run, tmp_path, monkeypatch):
    marker = tmp_path / "imported"
    source = f"import arcring\nopen({str(marker)!r}, 'w').close()\nclass Mine(arcring.Transformer): pass\n"
    (tmp_path / "marked.py").write_text(source)
    (tmp_path / "own.toml").write_text('model_class = "marked:Mine"')
    importable = [Importable(str(tmp_path))]
    launch(
        *tiny,
        "--config",
        tmp_path / "own.toml",
        "--encoder-layers",
        1,
        "--decoder-layers",
        1,
        "--steps",
        1,
        "--out-dir",
        run,
        hooks=importable,
    )
    marker.unlink()
    assert "marked:Mine" in refused("--out-dir", run, "--steps", 2, hooks=importable)
    monkeypatch.syspath_prepend(tmp_path)
    main(["export", str(run), str(tmp_path / "export")])
    with pytest.raises(UserError, match="marked:Mine"):
        Solver(tmp_path / "export")
    assert not marker.exists()
    launch("--config", tmp_path / "own.toml", "--out-dir", run, "--steps", 2, hooks=importable)  # The file names it.


def test_code_without_an_importable_name_resumes_and_solves_from_python(tiny, run):
    class Local(Transformer):
        def __init__(self, *args, scale):
            super().__init__(*args)

    tasks = tiny[tiny.index("--train-data") + 1]
    code = {"model_class": partial(Local, scale=4), "loss": lambda *inputs: own_code.with_z_loss(*inputs)}
    settings = {"config": "tiny", "train_data": [tasks], "eval_data": [], "device": "cpu", "threads": 1, "out_dir": run}
    assert [fit(**settings, **code, steps=steps).step for steps in (1, 2)] == [1, 2]
    assert Solver(run, device="cpu", **code).solve(tasks, views=1)
    with pytest.raises(UserError, match="in Python pass model_class"):
        Solver(run)
    for other in (Local, partial(Local, scale=1)):
        with pytest.raises(UserError, match="scale=4"):
            Solver(run, model_class=other)
    with pytest.raises(UserError, match="Give a class"):
        fit(**settings, model_class=torch.nn.Linear(1, 1))


def test_a_looped_one_shot_model_trains_alike_on_1_and_3_ranks_and_answers_with_more_loops(tiny, run, tmp_path):
    flags = [*tiny, "--model-class", "tests.own_code:Looped", "--steps", 3, "--fsdp-unit-size", 1]
    (tmp_path / "own.toml").write_text('extends = "tiny"\n[model_args]\nloops = 3')
    launch(*flags, "--config", tmp_path / "own.toml", "--out-dir", tmp_path / "one")
    launch(*flags, "--model-args", "loops=3", "--out-dir", run, ranks=3)
    for one, three in zip(lines(tmp_path / "one", "train"), lines(run, "train"), strict=True):
        assert (one["loss"], one["grad_norm"]) == pytest.approx((three["loss"], three["grad_norm"]), rel=1e-4)
    last = [line for line in read_records(run / "metrics.jsonl") if line["kind"] == "train"][-1]
    assert last["loss"] == pytest.approx(sum(last[f"loss_cross_entropy_{loop}"] for loop in (1, 2, 3)))
    assert "loops=3, not loops=4" in refused(*flags, "--steps", 4, "--model-args", "loops=4", "--out-dir", run)

    main(["export", str(run), str(tmp_path / "export")])
    solver, loops = Solver(tmp_path / "export", device="cpu", model_class=own_code.Looped), set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: loops.add(getattr(module, "loops", 0))):
        for changes in ({}, {"model_args": {"loops": 5}, "adapt_steps": 1}):
            assert len(solver.solve(tiny[tiny.index("--eval-data") + 1], views=2, **changes)) == 3
    assert loops == {0, 3, 5}


class Importable(str):
    def __call__(self, rank):
        sys.path.append(str(self))


class TakesNothing(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)


class WrongLogits(own_code.ForwardOnly):
    def forward(self, *inputs):
        return super().forward(*inputs)[:, :10] + 0


def mean_loss(logits, targets, tokens):
    return {"mean": torch.nn.functional.cross_entropy(logits, targets)}


def not_invertible(rng):
    return (lambda grid: grid * 0), (lambda grid: grid)


def no_grid(rng):
    return (lambda grid: grid + 10), (lambda grid: grid - 10)


@pytest.mark.parametrize(
    ("flag", "name", "words"),
    [
        ("--model-class", "mine.py", "MODULE:NAME"),
        ("--model-class", "absent:Model", "No module named 'absent'"),
        ("--model-class", f"{__name__}:Absent", "Absent"),
        ("--model-class", f"{__name__}:TakesNothing", "(settings, task_rows, dropout)"),
        ("--model-class", f"{__name__}:WrongLogits", "Tokenizer.symbols"),
        ("--loss", f"{__name__}:mean_loss", 'reduction="none"'),
        ("--augment", f"{__name__}:not_invertible", "does not restore"),
        ("--augment", f"{__name__}:no_grid", "from 0 to 9"),
    ],
)
def test_a_mistake_in_the_code_is_named(tiny, run, flag, name, words):
    assert words in refused(*tiny, "--steps", 1, "--out-dir", run, flag, name, "--data-workers", 1)
