from types import SimpleNamespace

import pytest

from arcring.config.values import build
from arcring.training.best import judge, method
from arcring.training.schedule import Position

SET = SimpleNamespace(name="eval", tasks=SimpleNamespace(fingerprint="tasks"))


def becomes_best(position, run_dir, metric, line, logged_with=None, **values):
    settings, kind = build({"keep_best": metric, **values}), "validation" if metric == "loss" else "evaluation"
    line = {"fingerprint": "tasks", "method": method(build(logged_with or values), kind), **line}
    fields = judge(settings, position, SET, run_dir, lambda *_: line)
    vars(position).update(fields)
    return bool(fields)


def test_the_models_own_score_counts_whether_or_not_task_networks_vote(tmp_path):
    position, voted = Position(), {"score": 0.9, "by_solver": {"model": 0.2, "task_networks": 0.9}}
    assert becomes_best(position, tmp_path, "score", voted, task_networks=4)
    assert not becomes_best(position, tmp_path, "score", {"score": 0.1})
    assert becomes_best(position, tmp_path, "score", {"score": 0.3})
    assert not becomes_best(position, tmp_path, "score", voted, task_networks=4, model_vote_weight=0.5)
    assert not becomes_best(position, tmp_path, "score", {"score": None})
    assert not becomes_best(position, tmp_path, "score", {"score": 1.0}, logged_with={"views": 2})


@pytest.mark.parametrize(
    ("metric", "change", "begins_anew"),
    [
        ("score", {"views": 2}, True),
        ("score", {"symmetries": "none"}, True),
        ("per_output", {"task_networks": 2}, True),
        ("loss", {"ema_decay": 0.9}, True),
        ("loss", {"context_pairs": 1}, True),
        ("loss", {"views": 2, "task_networks": 2, "use_ema": False}, False),
        ("score", {"generate_tokens": 99, "lr": 0.1, "null_task_rate": 0.5}, False),
    ],
)
def test_a_best_is_compared_only_with_values_that_were_measured_alike(tmp_path, metric, change, begins_anew):
    position = Position()
    assert becomes_best(position, tmp_path, metric, {metric: 0.5})
    (tmp_path / "best").symlink_to("AtomicDirectory_checkpoint_0_force")
    assert becomes_best(position, tmp_path, metric, {metric: 0.5}, **change) == begins_anew
    assert (tmp_path / "earlier_best_1").is_symlink() == begins_anew
