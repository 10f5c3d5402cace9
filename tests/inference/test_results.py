"""What becomes of results/NAME when other work is evaluated under that name."""

import json

import pytest

from arcring import UserError
from arcring.inference.results import refuse_foreign_results, replacing_results


def publish(folder, series, work, own=False, summary="scores.json"):
    with replacing_results(folder, series, work, ("tasks.json", {"task"}) if own else None):
        (folder / "submission.json").write_text(json.dumps({"task": work}))
        about = {"format": 1, "name": "eval", "step": 1, "protocol": {}, "source": "tasks.json", "work": work}
        (folder / summary).write_text(json.dumps(about))


def kept(folder):
    return sorted(json.loads(path.read_text())["task"] for path in folder.glob("earlier/*/submission.json"))


def test_each_series_keeps_its_newest_results_and_nothing_piles_up(tmp_path):
    publish(tmp_path, "run", "step1", own=True)
    publish(tmp_path, "run", "step2", own=True)
    publish(tmp_path, "again", "step2")  # An --eval-only that repeats the run's last evaluation.
    assert kept(tmp_path) == []
    for _ in range(2):
        publish(tmp_path, "other", "other2")
    assert kept(tmp_path) == ["step2"] and (tmp_path / "earlier/run/scores.json").exists()
    for step in (3, 4, 5):  # The same --eval-only again and again, beside a live run.
        publish(tmp_path, "run", f"step{step}", own=True)
        publish(tmp_path, "other", f"other{step}")
    assert kept(tmp_path) == ["other4", "step5"]


@pytest.mark.parametrize(("own", "expected"), [(True, []), (False, ["released"])])
def test_results_without_a_record_are_replaced_only_by_the_runs_own(tmp_path, own, expected):
    publish(tmp_path, "run", "released", own=True)
    (tmp_path / ".work.json").unlink()
    refuse_foreign_results(tmp_path)
    publish(tmp_path, "new", "new", own)
    assert kept(tmp_path) == expected


@pytest.mark.parametrize("name", ["submission.json", "scores.json", "protocol.json"])
def test_a_users_file_is_refused_at_the_start_and_kept_if_it_comes_later(tmp_path, name):
    (tmp_path / name).write_text('{"task": "mine"}')
    with pytest.raises(UserError, match=name):
        refuse_foreign_results(tmp_path)
    (tmp_path / name).unlink()
    publish(tmp_path, "run", "step1", own=True)
    (tmp_path / name).write_text('{"task": "mine"}')
    publish(tmp_path, "run", "step2", own=True)
    assert [path.read_text() for path in tmp_path.glob(f"earlier/*/{name}")] == ['{"task": "mine"}']


def test_results_are_kept_aside_beside_a_users_file_named_earlier(tmp_path):
    (tmp_path / "earlier").write_text("mine")
    publish(tmp_path, "run", "step1", own=True)
    publish(tmp_path, "other", "other")
    assert (tmp_path / "earlier").read_text() == "mine" and list(tmp_path.glob("earlier_/*/submission.json"))
