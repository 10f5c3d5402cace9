"""--sparse-task-updates changes only the rows of a step's tasks, the same on any number of ranks."""

import pytest
import torch

from tests.runs.jobs import assert_same_run, launch, lines, signal_in, tensors

TABLES = ("task_embedding", "task_gates", "task_gains", "decoder.1.task_embedding")
RECIPE = "--task-embedding --task-gates --task-modulation --upright-share 0.3 --neighbours --ema-decay 0.9"
RECIPE += " --batch-size 2 --grad-accum 2 --save-every-steps 1 --keep-last -1 --fsdp-unit-size 1 --test-epochs 9"


@pytest.fixture(scope="module")
def flags(tiny):
    return [*tiny, *RECIPE.split(), "--steps", 5, "--sparse-task-updates"]


@pytest.fixture(scope="module")
def sparse(flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("sparse")
    launch(*flags, "--out-dir", run, ranks=2)
    return run


def at_step(run, step):
    return tensors(run / f"AtomicDirectory_checkpoint_{step - 1}")


def test_a_step_gives_its_tasks_the_dense_update_and_leaves_the_others(flags, sparse, run):
    launch(*flags[:-1], "--out-dir", run, "--steps", 1, "--test-epochs", 0)
    dense, first, second = at_step(run, 1), at_step(sparse, 1), at_step(sparse, 2)
    assert lines(sparse)[0]["grad_norm"] == pytest.approx(lines(run)[0]["grad_norm"], rel=1e-5)
    for name in TABLES:
        drawn = dense[f"optimizer.{name}.exp_avg"].any(1)
        assert 1 <= drawn.sum() <= 4
        torch.testing.assert_close(first[f"optimizer.{name}.exp_avg"], dense[f"optimizer.{name}.exp_avg"])
        torch.testing.assert_close(first[f"model.{name}"][drawn], dense[f"model.{name}"][drawn], atol=1e-4, rtol=0)
        changed = (first[f"model.{name}"] != second[f"model.{name}"]).any(1)
        assert 1 <= changed.sum() <= 4 and not (changed & drawn)[1:].any()  # An epoch draws each task once.


def test_it_resumes_within_a_step_bit_for_bit(flags, sparse, run):
    launch(*flags, "--out-dir", run, ranks=2, hooks=[signal_in(3)])
    launch(*flags, "--out-dir", run, ranks=2)
    assert_same_run(run, sparse)


def test_it_resumes_at_another_size_and_can_be_turned_off(flags, sparse, run):
    launch(*flags, "--out-dir", run, hooks=[signal_in(3)])
    launch(*flags, "--out-dir", run, ranks=3)
    losses = [[line["loss"] for line in lines(each, "train")] for each in (run, sparse)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    launch("--out-dir", run, "--steps", 6, "--no-sparse-task-updates", "--device", "cpu")
    assert "ema.task_gates" in tensors(run)
