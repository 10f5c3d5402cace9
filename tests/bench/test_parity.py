import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from arcring.bench import parity
from arcring.errors import UserError
from arcring.optim.optimizer import Optimizer
from arcring.training.trainer import Trainer
from tests.bench.commands import run, run_all, toy_flags
from tests.ranks import run_ranks


def own_models(flags, *names):
    own = ["--loss", "tests.own_code:with_z_loss", "--augment", "tests.own_code:border", "--steps", "2", "--json"]
    return {name: ["parity", "--model-class", f"tests.own_code:{name}", *own, *flags] for name in names}


def alone(flags, folder):
    results = run_all(
        {
            "text": ["parity", "--dump", folder / "one", *flags],
            "seed": ["parity", "--dump", folder / "seed", "--seed", "1", *flags],
            "same": ["parity", "--compare", folder / "one", folder / "two"],
            "other": ["parity", "--compare", folder / "one", folder / "seed", "--json"],
            "idle flag": ["parity", "--compare", folder / "one", folder / "two", "--seed", "1"],
        }
    )
    results |= run_all(own_models(flags, "SeesTheFuture", "MixesEpisodes"))
    gradients = Trainer.gradients
    with patch.object(
        Trainer, "gradients", lambda self: gradients(self) | {"head.weight": self.model.head.weight.grad * 2}
    ):
        results["scaled"] = run("parity", "--steps", "1", "--json", *flags)
    with patch.object(
        Trainer, "update", lambda self, lr, metrics: Optimizer.step(self.optimizer, 2 * lr, 1 / metrics.target_tokens)
    ):
        results["update"] = run("parity", "--steps", "2", *flags)
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parity")


@pytest.fixture(scope="module")
def results(folder):
    flags = ["--optimizer", "muon", "--dropout", "0.5", "--grad-accum", "2", *toy_flags(folder / "tasks")]
    commands = {"ring": ["parity", "--json", "--dump", folder / "two", *flags]}
    ring = run_ranks(run_all, 2, commands | own_models(flags, "Everything", "ForwardOnly"))[0]
    return ring | run_ranks(alone, 1, flags, folder)[0]


def test_a_ring_matches_the_reference_in_every_parameter(results, folder):
    report = json.loads(results["ring"].out)
    assert (results["ring"].status, report["passed"], report["tolerance"]) == (0, True, 1e-4)
    assert set(load_file(folder / "two")) == {
        f"{n}/{name}" for n in (1, 2, 3) for name in ("loss", *report["gradients"])
    }
    assert "Parity holds" in results["text"].out


@pytest.mark.parametrize(
    ("name", "passed", "sees_future"),
    [
        ("Everything", True, False),
        ("ForwardOnly", True, False),
        ("SeesTheFuture", False, True),
        ("MixesEpisodes", False, False),
    ],
)
def test_the_author_of_a_model_learns_whether_it_is_right(results, name, passed, sees_future):
    report = json.loads(results[name].out)
    assert (results[name].status, report["passed"], report["sees_future"]) == (not passed, passed, sees_future)
    assert ("sees the future" in results[name].err) == sees_future


def test_a_wrong_gradient_scale_is_named(results):
    report = json.loads(results["scaled"].out)
    assert results["scaled"].status == 1
    assert [name for name, value in report["gradients"].items() if value > 1e-4] == ["head.weight"]
    assert "head.weight" in results["scaled"].err


def test_a_wrong_update_shows_in_the_next_step(results):
    assert results["update"].status == 1
    assert "too large" in results["update"].out


def test_dumps_of_two_topologies_agree_and_of_two_seeds_do_not(results):
    assert [results[name].status for name in ("same", "other", "idle flag")] == [0, 1, 2]


def test_what_is_not_finite_never_passes():
    good = {"a": torch.ones(2)}
    for bad in {"a": torch.tensor([1, torch.nan])}, {"a": torch.tensor([1, torch.inf])}:
        assert parity.differences(bad, good) == parity.differences(good, bad) == {"a": torch.inf}


def test_a_dump_that_cannot_be_compared_is_refused(tmp_path):
    parity.write_dump(tmp_path / "good", {"1/loss": torch.ones(())}, 1e-4)
    parity.write_dump(tmp_path / "longer", {"1/loss": torch.ones(()), "2/loss": torch.ones(())}, 1e-4)
    save_file({"1/loss": torch.ones(())}, tmp_path / "newer", {"kind": "arcring parity", "format": "2"})
    save_file({"1/loss": torch.ones(())}, tmp_path / "weights")
    (tmp_path / "text").write_text("not tensors")
    causes = {"longer": "2/loss", "newer": "Upgrade", "weights": "not a parity", "text": "cannot", "absent": "cannot"}
    for name, words in causes.items():
        with pytest.raises(UserError, match=words):
            parity.compare_dumps(tmp_path / "good", tmp_path / name)


def overwriting(flags, paths):
    return [run("parity", "--dump", path, *flags) for path in paths]


def test_a_dump_never_replaces_an_input(tmp_path):
    flags, held_out = toy_flags(tmp_path / "tasks"), shutil.copytree(tmp_path / "tasks", tmp_path / "held-out")
    export = shutil.copytree(Path(__file__).parents[1] / "runs/fixtures/format-1/export", tmp_path / "export")
    (config := tmp_path / "mine.toml").write_text("lr = 1e-3")
    flags = [*flags[flags.index("--threads") :], f"mine={held_out}", "--config", config, "--init-from", export]
    paths = [config, tmp_path / "tasks/task0.json", held_out / "task1.json", export / "model.safetensors"]
    before = [path.read_bytes() for path in paths]
    *refusals, folder = run_ranks(overwriting, 1, flags, [*paths, tmp_path])[0]
    for path, result in zip(paths, refusals, strict=True):
        assert result.status == 2 and f"--dump {path} would overwrite" in result.err
    assert "is a folder" in folder.err and [path.read_bytes() for path in paths] == before
