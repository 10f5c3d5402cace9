import json
import shutil
import zlib
from pathlib import Path

import pytest

from arcring import cli
from arcring.report.curves import MAX_POINTS, Curves
from arcring.report.runs import run_names
from tests.report.runs import MARKUP, edit_json, gather, make_blind, write_candidates, write_run
from tests.tasks.samples import example, write


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run")


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setattr("arcring.cli.report.configure_logging", lambda is_main: None)
    return lambda *arguments: cli.main(["report", *map(str, arguments)])


def describe(run):
    return gather(run)["runs"][0]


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
    report = gather(run, shutil.copytree(run, tmp_path / "copy" / "run"))
    assert len(report["tasks"]) == 5
    assert [each["name"] for each in report["runs"]] == [f"{tmp_path.name}/run", "copy/run"]
    assert run_names([Path("a/x"), Path("a/y")]) == ["x", "y"]


def test_attempts_are_still_shown_when_their_source_has_gone(run):
    (run / "tasks.json").unlink()
    [result] = describe(run)["results"]
    assert list(verdicts(result).values()) == ["unknown"] * 5
    assert "tasks.json" in result["notes"][0] and result["scores"]["score"] == 0.5


def test_a_set_without_solutions_shows_its_tasks_and_no_verdict(run):
    make_blind(run)
    report = gather(run)
    [result] = report["runs"][0]["results"]
    assert (set(verdicts(result).values()), result["notes"]) == ({"unknown"}, [])
    assert report["tasks"][0]["test"] == [["34"]]


@pytest.mark.parametrize("own_source", ["blind", "gone", "solved since"])
def test_a_run_that_was_evaluated_without_solutions_is_scored_once_they_are_there(run, own_source):
    [expected] = describe(run)["results"]
    solutions = make_blind(run)
    if own_source == "gone":
        (run / "tasks.json").unlink()
    if own_source == "solved since":
        solutions, _ = None, solutions.replace(run / "tasks.json")
    report = gather(run, tasks=solutions)
    [result] = report["runs"][0]["results"]
    assert (result["scores"]["score"], result["scores"]["tasks"]) == (0.5, 5)
    assert (verdicts(result), result["notes"], report["notes"]) == (verdicts(expected), [], [])


def test_given_tasks_score_only_the_evaluated_ones_and_keep_leaks_apart(run):
    solutions, pair = make_blind(run, leaked_ids=["second-try"]), {"input": [[1]], "output": [[2]]}
    edit_json(solutions, extra={"train": [pair], "test": [pair]})
    [result] = gather(run, tasks=solutions)["runs"][0]["results"]
    assert (result["scores"]["score"], result["scores"]["leaked"]) == (1.5 / 4, {"tasks": 1, "score": 1.0})
    assert [answer["id"] for answer in result["answers"] if answer["leaked"]] == ["second-try"]
    assert result["notes"] == []


def test_given_tasks_are_never_passed_over_in_silence(run):
    assert "is not used" in gather(run, tasks=run / "tasks.json")["notes"][0]
    solutions, pair = make_blind(run), {"input": [[1]], "output": [[2]]}
    assert "is not used" in gather(run, tasks=run / "tasks.json")["notes"][0]
    edit_json(solutions, far={"train": [pair], "test": [pair]})
    [result] = gather(run, tasks=solutions)["runs"][0]["results"]
    assert "score" not in result["scores"] and "other test inputs in 1 task: far" in result["notes"][0]


def write_evaluation(folder, ending="", answers=None, **summary):
    scores = {"format": 1, "score": 0.0, "fully_solved": 0.0, "tasks": 5}
    write(folder / f"scores.json{ending}", scores | summary)
    if answers is not None:
        write(folder / f"submission.json{ending}", answers)


def listed(result):
    return [(other["file"], other["scores"]["step"], other["origin"]) for other in result["others"]]


def test_the_runs_own_result_is_found_among_numbered_backups(run):
    folder, [expected] = run / "results/eval", describe(run)["results"]
    edit_json(run / "config.json", run_id="this")
    edit_json(folder / "scores.json", run_id="this", eval_only=False)
    write_evaluation(folder, ".1", {"far": []}, step=25, run_id="this", eval_only=False)  # From before a rewind.
    # The next evaluation gave the same answers as the run's own, so the two share one backup of them.
    (folder / "scores.json").rename(folder / "scores.json.2")
    (folder / "submission.json").rename(folder / "submission.json.10")
    write_evaluation(folder, ".10", step=20, run_id="this", eval_only=True)
    write_evaluation(folder, "", {"far": []}, step=90, run_id="that", eval_only=False)
    [result] = describe(run)["results"]
    assert (result["scores"]["step"], result["scores"]["score"], result["origin"]) == (20, 0.5, None)
    assert (result["answers"], result["notes"]) == (expected["answers"], [])
    others = [("scores.json", 90, "another run"), ("scores.json.10", 20, "--eval-only"), ("scores.json.1", 25, None)]
    assert listed(result) == others
    for own in ("scores.json.1", "scores.json.2"):
        (folder / own).unlink()
    [result] = describe(run)["results"]
    assert (result["scores"]["step"], result["origin"]) == (20, "--eval-only")


def test_another_evaluation_without_solutions_is_scored_only_by_its_own_answers(run):
    folder, solutions = run / "results/eval", make_blind(run, eval_only=False)
    checksum = zlib.crc32((folder / "submission.json").read_bytes())
    for number in (0, 1):
        backup = Path(shutil.copy(folder / "protocol.json", folder / f"protocol.json.{number + 1}"))
        edit_json(backup, eval_only=True, submission_crc32=checksum + number)
    [result] = gather(run, tasks=solutions)["runs"][0]["results"]
    assert [other["scores"].get("score") for other in result["others"]] == [None, 0.5]


@pytest.mark.parametrize(("step", "score"), [(10, 0.0), (20, 0.6), (20, 0.5)])
def test_the_own_result_of_an_older_run_is_found_where_it_was_moved_aside(run, step, score):
    folder, [expected] = run / "results/eval", describe(run)["results"]
    (folder / "earlier/3fa2").mkdir(parents=True)
    for name in ("scores.json", "submission.json"):
        (folder / name).rename(folder / "earlier/3fa2" / name)
    write_evaluation(folder, "", {"far": []}, step=step, score=score)
    [result] = describe(run)["results"]
    assert (result["scores"], result["answers"]) == (expected["scores"], expected["answers"])
    assert listed(result) == [("scores.json", step, None)]


def test_answers_that_disagree_with_the_scores_are_pointed_out(run):
    edit_json(run / "results/eval/submission.json", **{"second-try": []})
    [result] = describe(run)["results"]
    assert verdicts(result)["second-try"] == "unanswered"
    assert "do not give the recorded scores" in result["notes"][0]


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
        "--out": [run, "--out", run / "config.json" / "page.html"],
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
    report = gather(path, run, tasks=tasks)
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


def test_an_input_is_never_overwritten(run, tmp_path, command, capsys):
    submission = shutil.copy(run / "results/eval/submission.json", tmp_path / "answers.html")
    refused = [([submission, "--tasks", run / "tasks.json", "--out", submission], submission)]
    for number, name in enumerate(["metrics.jsonl", "tasks.json", "results/eval/submission.json"]):
        (link := tmp_path / f"{number}.html").symlink_to(run / name)
        refused.append(([run, "--out", link], link))
    for arguments, file in refused:
        before = file.read_bytes()
        with pytest.raises(SystemExit, match="2"):
            command(*arguments)
        assert str(file) in capsys.readouterr().err and file.read_bytes() == before


def test_any_file_but_an_earlier_page_of_the_same_runs_becomes_a_backup(run, tmp_path, command):
    page, namesake = run / "report.html", write_run(tmp_path / "other" / "run")
    write(page, "My notes")
    command(run)
    edit_json(run / "config.json", preset="changed")
    command(run)
    earlier = page.read_text()
    command(namesake, "--out", page)
    backups = {path.name: path.read_text() for path in run.glob("report.html.*")}
    assert backups == {"report.html.1": "My notes", "report.html.2": earlier}
    assert '"changed"' in earlier and '"changed"' not in page.read_text()
    command(run, "--out", "/dev/null")


OUTCOMES = (
    "Of 5 test inputs: 1 solved, 2 outvoted (the right grid was a candidate but not an attempt), 1 never found, "
    "1 without any candidate."
)


def test_candidates_go_with_the_submissions_in_order_or_stand_alone(run, tmp_path, command, capsys):
    tasks, submission, candidates = write_candidates(tmp_path)
    other = shutil.copy(candidates, tmp_path / "other.jsonl")
    command(run, submission, "--tasks", tasks, "--candidates", candidates, other)
    command("--tasks", tasks, "--candidates", candidates)
    lines = [f"{name}: {OUTCOMES}" for name in ("answers.json", "other.jsonl", "candidates.jsonl")]
    lines = [*lines[:2], str(run / "report.html"), lines[2], str(tmp_path / "report.html")]
    assert capsys.readouterr().out.splitlines() == lines
    runs = gather(submission, submission, tasks=tasks, candidates=[candidates])["runs"]
    runs += gather(tasks=tasks, candidates=[candidates])["runs"]
    scores = [each["results"][0]["scores"] for each in runs]
    assert [(each["score"], each.get("ceiling")) for each in scores] == [(0.25, 0.625), (0.25, None), (0.25, 0.625)]


def test_the_page_holds_the_leading_candidates_and_the_right_one(tmp_path):
    tasks, _, candidates = write_candidates(tmp_path)

    def deep():
        [result] = gather(tasks=tasks, candidates=[candidates])["runs"][0]["results"]
        test = next(answer["tests"][0] for answer in result["answers"] if answer["id"] == "deep")
        ranks = [each["rank"] for each in test["candidates"]]
        return ranks, test["more_candidates"], test["outvoted"], result["scores"].get("outcomes")

    assert deep() == ([*range(1, 11), 1501], 1989, True, OUTCOMES)
    candidates.write_bytes(b"\xef\xbb\xbf" + candidates.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert deep() == ([*range(1, 11), 1501], 1989, True, OUTCOMES)
    blind = {name: task | {"test": [{"input": [[3, 4]]}] * 2} for name, task in json.loads(tasks.read_text()).items()}
    write(tasks, blind)
    assert deep() == ([*range(1, 11)], 1990, False, None)


def test_faulty_candidates_are_refused_with_their_line(tmp_path, command, capsys):
    tasks, submission, candidates = write_candidates(tmp_path)
    text = candidates.read_text()

    def refusal(content, *arguments):
        candidates.write_text(content)
        with pytest.raises(SystemExit, match="2"):
            command(*arguments, "--candidates", candidates)
        error = capsys.readouterr().err
        assert candidates.read_text() == content and str(candidates) in error
        return error

    faults = {
        "the file is empty": "",
        "line 5, column 45: the JSON is cut short": text[:-4],
        "has no line for 1 test input that": text[: text.index('{"task": "skipped"')],
        "line 1 is an object with the keys": submission.read_text(),
        'line 3: "test" is -1': text.replace('"test": 1', '"test": -1'),
        "line 6: solved[0] has a line already": text * 2,
        "line 4: other[0] has no answer in": text.replace("deep", "other"),
        "line 2: third[0]: its first candidates are not the attempts": text.replace("[[2, 1", "[[5, 1"),
        "line 1: solved[0]: its first candidates are not": '{"task": "solved", "test": 0, "candidates": []}',
        "line 1: solved[0].candidates[0].grid row 0, column 0 is 11": text.replace("[[1, 0", "[[11, 0"),
        "line 1: solved[0].candidates[0].votes is a list": text.replace('"votes": 3', '"votes": []'),
    }
    for cause, content in faults.items():
        assert cause in refusal(content, submission, "--tasks", tasks)
    assert "answers none of the tasks" in refusal(text.replace('"task": "', '"task": "x'), "--tasks", tasks)
    assert "Add --tasks" in refusal(text)
    candidates = tmp_path / "candidates.html"
    assert "would overwrite an input" in refusal(text, submission, "--tasks", tasks, "--out", candidates)
