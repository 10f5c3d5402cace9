import json
import shutil
from pathlib import Path

import pytest

from arcring import cli
from arcring.report.curves import MAX_POINTS, Curves
from arcring.report.page import gather
from arcring.report.runs import run_names
from tests.report.runs import MARKUP, edit_json, write_run
from tests.tasks.samples import example, write


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run")


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setattr("arcring.cli.report.configure_logging", lambda is_main: None)
    return lambda *arguments: cli.main(["report", *map(str, arguments)])


def describe(run):
    return gather([run])["runs"][0]


def verdicts(result):
    return {answer["id"]: answer["verdict"] for answer in result["answers"]}


def test_each_task_is_filed_under_its_worst_test_input(run):
    [result] = describe(run)["results"]
    expected = {"second-try": "solved", "close": "near_miss", "far": "wrong", "half": "wrong_size", MARKUP: "solved"}
    assert verdicts(result) == expected
    assert [answer["tests"][0]["wrong_cells"] for answer in result["answers"][:3]] == [[None, 0], [2, 9], [3, None]]
    assert result["notes"] == []


def test_a_resume_with_no_ending_before_it_is_a_kill_placed_on_every_axis(run):
    events = describe(run)["events"]
    assert [event["event"] for event in events] == ["start", "preempted", "resume", "killed", "resume"]
    assert [events[3][axis] for axis in ("step", "tokens", "elapsed_s")] == [8, 8000, 480]


def test_counts_and_phases_become_shares_and_evaluations_get_every_axis(run):
    train, evaluation = describe(run)["curves"]
    assert train["metrics"]["solved"]["mean"][0] == train["metrics"]["time_forward"]["mean"][0] == 0.25
    assert [evaluation[axis] for axis in ("step", "tokens", "elapsed_s")] == [[20], [20_000], [1200]]


def test_a_loss_term_has_a_curve_from_the_line_where_it_first_appears(run):
    train, evaluation = describe(run)["curves"]
    assert train["metrics"][f"loss_{MARKUP}"]["mean"] == [None, None, *range(-3, -21, -1)]
    assert list(evaluation["metrics"]) == ["score"]


def test_thinning_keeps_the_mean_and_a_single_spike():
    losses = {1234: 41.0, 5000: None, 6000: float("inf")}
    [series] = Curves({"kind": "train", "step": s, "loss": losses.get(s, 1.0)} for s in range(1, 8001)).thinned()
    loss = series["metrics"]["loss"]
    assert len(series["step"]) == MAX_POINTS
    assert (set(loss["low"]), set(loss["mean"]), set(loss["high"])) == ({1}, {1, 3}, {1, 41})
    assert series["step"][loss["high"].index(41)] == pytest.approx(1234, abs=10)


def test_runs_share_their_tasks_and_get_names_that_differ(run, tmp_path):
    report = gather([run, shutil.copytree(run, tmp_path / "copy" / "run")])
    assert len(report["tasks"]) == 5
    assert [each["name"] for each in report["runs"]] == [f"{tmp_path.name}/run", "copy/run"]
    assert run_names([Path("a/x"), Path("a/y")]) == ["x", "y"]


def test_attempts_are_still_shown_when_their_source_has_gone(run):
    (run / "tasks.json").unlink()
    [result] = describe(run)["results"]
    assert list(verdicts(result).values()) == ["unknown"] * 5
    assert "tasks.json" in result["notes"][0] and result["scores"]["score"] == 0.5


def test_a_set_without_solutions_shows_its_tasks_and_no_verdict(run):
    tasks = json.loads((run / "tasks.json").read_text())
    blind = {name: task | {"test": [{"input": [[7]]}] * len(task["test"])} for name, task in tasks.items()}
    edit_json(run / "tasks.json", **blind)
    (run / "results/eval/scores.json").unlink()
    (run / "results/eval/protocol.json").write_text(json.dumps({"format": 1, "source": str(run / "tasks.json")}))
    report = gather([run])
    [result] = report["runs"][0]["results"]
    assert (set(verdicts(result).values()), result["notes"]) == ({"unknown"}, [])
    assert report["tasks"][0]["test"] == [["7"]]


def test_answers_that_disagree_with_the_scores_are_pointed_out(run):
    edit_json(run / "results/eval/submission.json", **{"second-try": []})
    [result] = describe(run)["results"]
    assert verdicts(result)["second-try"] == "unanswered"
    assert "do not give its scores" in result["notes"][0]


def test_results_are_found_where_the_settings_put_them(run, tmp_path):
    (run / "results").rename(tmp_path / "elsewhere")
    edit_json(run / "config.json", settings={"results_dir": str(tmp_path / "elsewhere")})
    assert [result["name"] for result in describe(run)["results"]] == ["eval"]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_any_one_missing_or_torn_file_leaves_the_rest_of_the_page(run, command, damage):
    for path in [path for path in run.rglob("*") if path.is_file()]:
        content = path.read_bytes()
        damage(path)
        command(run)
        path.write_bytes(content)
        data = (run / "report.html").read_text().partition('id="data">')[2].partition("</script>")[0]
        [shown] = json.loads(data)["runs"]
        assert shown["curves"] or path.name == "metrics.jsonl"
        assert shown["results"][0]["answers"] or path.name == "submission.json"


def test_mistakes_get_one_message_and_status_2(run, tmp_path, command, capsys):
    newer = write_run(tmp_path / "newer")
    edit_json(newer / "config.json", format=2)
    mistakes = {
        "at least one run folder": [],
        "is not a folder": [tmp_path / "absent"],
        "has no config.json": [tmp_path],
        "Upgrade arcring": [newer],
        "ends in .html": [run, "--out", run / "metrics.jsonl"],
        "cannot write": [run, "--out", run / "config.json" / "page.html"],
    }
    for cause, arguments in mistakes.items():
        with pytest.raises(SystemExit) as caught:
            command(*arguments)
        assert caught.value.code == 2 and cause in capsys.readouterr().err


def test_a_submission_is_shown_beside_a_run_and_shares_its_tasks(run, tmp_path):
    answers = json.loads((run / "results/eval/submission.json").read_text())
    del answers["far"]
    answers["close"] = [{"attempt_1": [], "attempt_2": None}]
    path, tasks = Path(write(tmp_path / "other.json", answers)), shutil.move(run / "tasks.json", tmp_path)
    report = gather([path, run], str(tasks))
    [submitted], [own] = (each["results"] for each in report["runs"])
    assert verdicts(submitted) == verdicts(own) | {"far": "unanswered", "close": "unanswered"}
    assert submitted["scores"]["score"] == submitted["scores"]["by_size"][0]["score"] == 0.5
    assert "count as unsolved, in 1 task: far" in submitted["notes"][0] and len(report["tasks"]) == 5


def test_the_page_of_a_submission_is_written_beside_it(run, tmp_path, command, capsys):
    path = shutil.copy(run / "results/eval/submission.json", tmp_path)
    command(path, "--tasks", run / "tasks.json")
    command(path, run, "--tasks", run / "tasks.json")
    assert capsys.readouterr().out.split() == [str(tmp_path / "report.html"), str(run / "report.html")]
    other = write(tmp_path / "crop.json", example("crop"))
    for cause, arguments in {"together with --tasks": [], "answers none of the tasks": ["--tasks", other]}.items():
        with pytest.raises(SystemExit, match="2"):
            command(path, *arguments)
        assert cause in capsys.readouterr().err


def test_only_a_report_or_a_named_file_is_replaced_and_never_an_input(run, tmp_path, command, capsys):
    page, own = run / "report.html", "<!doctype html><title>My arcring report</title>"
    write(page, own)
    submission = shutil.copy(run / "results/eval/submission.json", tmp_path / "answers.html")
    refused = [([run], page), ([submission, "--tasks", run / "tasks.json", "--out", submission], submission)]
    for number, name in enumerate(["metrics.jsonl", "tasks.json", "results/eval/submission.json"]):
        (link := tmp_path / f"{number}.html").symlink_to(run / name)
        refused.append(([run, "--out", link], link))
    for arguments, file in refused:
        before = file.read_bytes()
        with pytest.raises(SystemExit, match="2"):
            command(*arguments)
        assert str(file) in capsys.readouterr().err and file.read_bytes() == before
    command(run, "--out", page)
    command(run)
    assert page.read_text() != own
