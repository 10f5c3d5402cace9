"""The report of a real run folder."""

from tests.report.runs import gather
from tests.runs.jobs import launch


def test_the_report_keeps_the_runs_own_result_and_lists_those_of_eval_only(finished, tiny):
    [own] = gather(finished)["runs"][0]["results"]
    older = ["--eval-only", "--out-dir", finished, "--checkpoint", 3]
    launch(*older, "--eval-data", f"eval={tiny[-1]}", f"seen={tiny[-3]}", "--eval-max-tasks", 2, "--task-networks", 1)
    kept, seen = gather(finished)["runs"][0]["results"]
    [other] = kept["others"]
    assert kept | {"others": []} == own and own["scores"]["step"] == 7
    assert (other["scores"]["step"], other["origin"]) == (3, "--eval-only")
    assert other["scores"]["by_solver"].keys() == {"model", "task_networks"}
    assert (seen["origin"], seen["notes"]) == ("--eval-only", [])
    assert (seen["scores"]["score"], seen["scores"]["leaked"]["tasks"]) == (None, 2)
    assert [answer["leaked"] for answer in seen["answers"]] == [True, True]
