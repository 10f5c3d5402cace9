import copy
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from arcring import Solver, UserError
from arcring.checkpoint import open_checkpoint, write_export
from arcring.config.settings import InferenceSettings
from arcring.inference import adaptation
from arcring.inference.loading import read_checkpoint
from arcring.inference.runner import Runner
from arcring.runtime.device import configure_arithmetic, preserved_process
from arcring.runtime.world import World
from arcring.tasks.sources import parse_tasks
from tests import own_code
from tests.inference.test_released import EXPORT
from tests.inference.trained import swap_task

KNOWN = {"renamed": swap_task(1, 2, seed=0), "known1": swap_task(3, 4, seed=1)}
NEW = {"a": swap_task(1, 4, seed=50), "b": swap_task(2, 3, seed=51)}


def solved(submission, tasks):
    return [
        entry["attempt_1"] == pair["output"]
        for name, task in tasks.items()
        for entry, pair in zip(submission[name], task["test"], strict=True)
    ]


@pytest.mark.parametrize("settings", [{"views": 1}, {"views": 8}, {"views": 8, "rescore_views": 4}])
def test_known_tasks_are_solved_whatever_their_id(run, settings):
    assert all(solved(Solver(run).solve(KNOWN, **settings), KNOWN))
    assert not dist.is_initialized()


def test_views_are_undone(run):
    *_, loaded = read_checkpoint(run, World(torch.device("cpu")), lambda saved, _: saved.settings)
    loaded = replace(loaded, settings=replace(loaded.settings, inference=InferenceSettings(views=8)))
    runner = Runner([loaded], parse_tasks({"one": KNOWN["renamed"]}, "tasks"), World(torch.device("cpu")))
    runner.run()
    assert [ranked[0].votes for ranked in runner.answers().ranked["one"]] == [8, 8]


@pytest.mark.parametrize("settings", [{}, {"adapt_tasks": 2, "adapt_steps": 80}])
def test_adaptation_teaches_unseen_tasks_and_leaves_no_trace(run, settings):
    solver, random_state = Solver(run), torch.get_rng_state()
    before = solver.solve(NEW)
    assert not any(solved(before, NEW))
    rates = {"adapt_lr": 1e-2, "adapt_embedding_lr_scale": 1}  # Those that this toy model was trained with.
    with torch.no_grad():
        assert all(solved(solver.solve(NEW, **{"adapt_steps": 40} | rates | settings), NEW))
    assert solver.solve(NEW) == before
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_divergence_at_the_default_rate_leaves_the_unadapted_answers(run, monkeypatch, caplog):
    monkeypatch.setattr(adaptation, "SHARE_OF_RUN_LR", 1e32)
    assert Solver(run).solve(KNOWN, adapt_steps=9) == Solver(run).solve(KNOWN)
    assert "adaptation to known1 diverged" in caplog.text


def test_the_callers_torch_modes_change_no_answer_and_stay(run):
    settings = {"views": 2, "adapt_steps": 2, "task_networks": 1}
    expected = Solver(run).solve(NEW, **settings)
    with preserved_process(), torch.inference_mode(), torch.autocast("cpu"):
        torch.set_default_dtype(torch.float64)
        assert Solver(run).solve(NEW, **settings) == expected
        assert torch.get_default_dtype() == torch.float64
        assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")


def arithmetic():
    denormals = (torch.full((1 << 17,), 1 << 10, dtype=torch.int32).view(torch.float32) * 2).view(torch.int32)
    return {
        "denormals kept": denormals.count_nonzero().item() / len(denormals),  # On every one of torch's threads.
        "precision": torch.get_float32_matmul_precision(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "workspace": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    }


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_arithmetic_is_the_commands_and_the_callers_is_put_back(run, monkeypatch, device):
    def configure(settings, _):
        configure_arithmetic(replace(settings, tf32=True, deterministic=True), torch.device(device))

    seen = []
    monkeypatch.setattr("arcring.models.family.configure_arithmetic", configure)
    monkeypatch.setattr(Runner, "run", lambda *_: seen.append(arithmetic()))
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    with preserved_process():
        torch.set_num_threads(2)
        torch.set_float32_matmul_precision("medium")
        before = arithmetic()
        Solver(run).solve(NEW)
        assert arithmetic() == before
    expected = {"cpu": (0, "highest", False, None), "cuda": (0, "high", True, ":4096:8")}
    assert tuple(seen[0].values()) == expected[device]


def test_ctrl_c_ends_a_long_solve(run):
    def loss(*arguments):
        if not interrupted:
            interrupted.append(True)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return own_code.with_z_loss(*arguments)

    interrupted, solver = [], Solver(run, loss=loss)
    with pytest.raises(KeyboardInterrupt):
        solver.solve(NEW, adapt_steps=10**6)
    assert all(solved(solver.solve(KNOWN), KNOWN))


def test_the_models_vote_weight_decides_between_it_and_the_networks(run):
    alone, solver = Solver(run).solve(NEW, views=1), Solver(run)
    heavy, light = (solver.solve(NEW, views=1, task_networks=1, model_vote_weight=each) for each in (9, 0))
    for name in NEW:
        assert heavy[name][0]["attempt_1"] == alone[name][0]["attempt_1"] != light[name][0]["attempt_1"]
        assert heavy[name][0]["attempt_2"] == light[name][0]["attempt_1"]


def test_adaptation_learns_in_bfloat16(run):
    tasks = {"a": NEW["a"]}
    assert all(solved(Solver(run, precision="bfloat16").solve(tasks, adapt_steps=40, adapt_lr=1e-2), tasks))


def test_own_code_may_be_given_as_objects(run):
    calls = []

    def flip(rng):
        calls.append("augment")
        return np.flipud, np.flipud

    def loss(logits, targets, tokens):
        calls.append("loss")
        return own_code.with_z_loss(logits, targets, tokens)

    assert all(solved(Solver(run, augment=flip, loss=loss).solve(KNOWN, adapt_steps=2, adapt_lr=1e-4), KNOWN))
    assert "augment" in calls and calls.count("loss") == 2 * len(KNOWN)
    with pytest.raises(UserError, match="--model-class is the stock model"):
        Solver(run, model_class=own_code.ForwardOnly)


def test_a_module_that_is_being_imported_may_name_its_own_code(run, tmp_path, monkeypatch):
    code = "import arcring, numpy\nflip = lambda rng: (numpy.flipud, numpy.flipud)\n"
    (tmp_path / "names_itself.py").write_text(f"{code}solver = arcring.Solver('{run}', augment='names_itself:flip')")
    monkeypatch.syspath_prepend(tmp_path)
    assert all(solved(__import__("names_itself").solver.solve(KNOWN), KNOWN))


def test_tasks_that_any_member_was_trained_on_are_named(run, caplog):
    Solver(run).solve(NEW, views=1)
    assert "leaked" not in caplog.text
    Solver([EXPORT, run]).solve(KNOWN | NEW, views=1)
    assert "a test pair of 2 tasks, so leave them out of any score: known1, renamed." in caplog.text


def test_solutions_change_no_answer(run):
    blind = copy.deepcopy(NEW)
    for task in blind.values():
        task["test"] = [{"input": pair["input"]} for pair in task["test"]]
    solver = Solver(run)
    assert solver.solve(blind, adapt_steps=5) == solver.solve(NEW, adapt_steps=5)


def test_an_export_gives_the_answers_of_its_checkpoint(run, tmp_path):
    write_export(open_checkpoint(run), tmp_path / "export")
    for settings in ({"views": 8, "rescore_views": 2}, {"adapt_steps": 3}):
        assert Solver(tmp_path / "export").solve(KNOWN | NEW, **settings) == Solver(run).solve(KNOWN | NEW, **settings)


def test_tasks_that_cannot_be_learnt_or_read_still_get_entries(run):
    large = [[1] * 5]
    tasks = {
        "large demo": {"train": [{"input": large, "output": large}], "test": [{"input": [[1]]}]},
        "large test": {"train": NEW["a"]["train"], "test": [{"input": large}]},
    }
    submission = Solver(run).solve(tasks, adapt_steps=2)
    assert submission["large demo"] == Solver(run).solve(tasks)["large demo"]
    assert submission["large test"] == [{"attempt_1": [[0, 0], [0, 0]], "attempt_2": [[0, 0], [0, 0]]}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"view": 2}, "no setting 'view'"),
        ({"rescore_views": 10**8}, "at most 100,000"),
        ({"views": 0}, "--views is 0"),
        ({"views": "many"}, "whole number"),
        ({"adapt_steps": 1.5}, "whole number"),
        ({"adapt_steps": -1}, "--adapt-steps is -1"),
        ({"adapt_steps": "auto"}, "--time-limit"),
        ({"adapt_steps": 10**400}, "--adapt-steps is 1000|adapt_steps is 1000"),
        ({"adapt_batch_size": 10**8}, "--adapt-batch-size is 100000000"),
        ({"adapt_steps": 9, "adapt_lr": 1e30}, "diverged"),
    ],
)
def test_bad_settings_are_refused_by_name(run, settings, message):
    with pytest.raises(UserError, match=message):
        Solver(run).solve(NEW, **settings)


def test_the_package_and_the_flags_load_without_torch():
    code = "import sys, arcring.solve, arcring.inference.options; arcring.UserError; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
