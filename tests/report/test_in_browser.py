import math

import pytest

from arcring.files import write_json
from arcring.report.page import gather, render
from tests.report.browser import CHROMIUM, Browser
from tests.report.runs import MARKUP, edit_json, write_run

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done, 50))))"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Whatever the test then does, the page must raise no error and load nothing else."""
    page = tmp_path / "report.html"

    def show(*runs, tasks=None):
        page.write_bytes(render(gather(runs, tasks and str(tasks))))
        browser.open(page)
        browser.evaluate(f"document.getElementById('tasks').scrollIntoView(); {TWO_FRAMES}")

    yield show
    assert browser.heard("Runtime.exceptionThrown", "Log.entryAdded") == []
    assert [event["request"]["url"] for event in browser.heard("Network.requestWillBeSent")] == [page.as_uri()]


def texts(browser, selector):
    nodes = f"[...document.querySelectorAll({selector!r})]"
    return browser.evaluate(f"{nodes}.filter((node) => node.checkVisibility()).map((node) => node.textContent)")


def press(browser, value):
    browser.evaluate(f"document.querySelector('button[value={value}]').click(); {TWO_FRAMES}")


def test_filters_search_and_axes_change_what_is_shown(browser, show, tmp_path):
    show(write_run(tmp_path / "a"), write_run(tmp_path / "b", steps=10))
    for verdict, ids in {"solved": ["second-try", MARKUP], "wrong_size": ["half"], "near_miss": ["close"]}.items():
        press(browser, verdict)
        assert texts(browser, ".task h3") == ids
    assert [text.split()[-2] for text in texts(browser, ".task figcaption")[1:3]] == ["2", "9"]
    press(browser, "all")
    browser.evaluate("document.querySelector('input').focus()")
    browser.call("Input.insertText", text="AL")
    assert texts(browser, ".task h3") == ["half"]
    for axis, end in {"step": "20", "tokens": "20k", "elapsed_s": "20 min"}.items():
        press(browser, axis)
        assert texts(browser, ".chart:first-child text")[-1] == end
    assert len(texts(browser, ".chart:first-child polyline")) == 2
    assert "8 views" in texts(browser, ".score")[0] and "not a held-out score" in texts(browser, ".score")[0]


def test_exactly_the_wrong_cells_are_crossed_out(browser, show, tmp_path):
    show(write_run(tmp_path / "run"))
    press(browser, "near_miss")
    white_centres = browser.evaluate("""{
      const canvas = document.querySelectorAll('.task:not([hidden]) .test canvas')[1];
      const { data, width } = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
      const centre = (index) => Math.floor((Math.floor(index) + 0.5) * width / 10);
      const pixel = (cell) => data.subarray(4 * (centre(cell / 10) * width + centre(cell % 10))).slice(0, 3);
      [...Array(40).keys()].filter((cell) => pixel(cell).every((channel) => channel > 240));
    }""")
    assert white_centres == [0, 1]


def test_names_from_files_stay_text(browser, show, tmp_path):
    name = "<img src=x onerror=window.broken=1><!--"
    show(write_run(tmp_path / name, set_name=name))
    assert browser.evaluate("[window.broken ?? 0, document.images.length, document.scripts.length]") == [0, 0, 2]
    assert browser.evaluate("document.title").startswith(name)
    assert texts(browser, ".chart h3")[:2] == ["Loss", f"Loss term {MARKUP}"]
    assert texts(browser, ".score h3") == [f"{name} on {name}"]
    assert all(MARKUP in texts(browser, selector) for selector in (".task h3", "#runs dd", "#history td"))


def test_only_tasks_near_the_window_are_drawn(browser, show, tmp_path):
    run, grid = write_run(tmp_path / "run"), [[1, 2]]
    pairs = [{"input": grid, "output": grid}]
    write_json(run / "tasks.json", {f"t{index}": {"train": pairs * 21, "test": pairs} for index in range(400)})
    submission = {f"t{index}": [{"attempt_1": grid, "attempt_2": grid}] for index in range(400)}
    write_json(run / "results/eval/submission.json", submission)
    show(run)
    assert len(texts(browser, ".task")) == 400
    assert 0 < len(texts(browser, ".task.drawn")) < 30
    browser.evaluate(f"document.querySelector('.task:last-child').scrollIntoView(); {TWO_FRAMES}")
    assert len(texts(browser, ".task:last-child canvas")) == 2 * 20 + 4
    assert texts(browser, ".task:last-child .label")[0] == "The first 20 of 21 demonstrations"


def test_runs_with_little_to_show_still_make_a_page(browser, show, tmp_path):
    write_json(tmp_path / "new/config.json", {"format": 1})
    bare = write_run(tmp_path / "bare", steps=1)
    (bare / "results/eval/scores.json").unlink()
    show(tmp_path / "new", bare)
    assert texts(browser, "#runs h3") == ["new", "bare"]
    assert set(texts(browser, ".task .badge")) == {"Not scored"}
    assert [text.split()[0] for text in texts(browser, ".task:first-of-type figcaption")] == ["Attempt"] * 2
    assert not browser.evaluate("/NaN|undefined|Infinity/.test(document.querySelector('main').innerHTML)")


def key(browser, name):
    code = {"Tab": 9, "Escape": 27, "End": 35, "Home": 36, "ArrowLeft": 37, "ArrowRight": 39}[name]
    for kind in ("rawKeyDown", "keyUp"):
        browser.call("Input.dispatchKeyEvent", type=kind, key=name, code=name, windowsVirtualKeyCode=code)


def search(browser, text):
    browser.evaluate("document.querySelector('input').focus(); document.querySelector('input').select()")
    browser.call("Input.insertText", text=text)


def click(browser, selector):
    browser.evaluate(f"document.querySelector({selector!r}).click(); {TWO_FRAMES}")


def test_the_keyboard_reads_a_chart_in_the_units_of_its_axis(browser, show, tmp_path):
    browser.call("Emulation.setFocusEmulationEnabled", enabled=True)
    show(write_run(tmp_path / "run"))
    for axis, (second, last) in {
        "step": ("step 2", "step 20"),
        "tokens": ("2,000 tokens", "20,000 tokens"),
        "elapsed_s": ("2 min", "20 min"),
    }.items():
        press(browser, axis)
        browser.evaluate("document.querySelector('button[value=elapsed_s]').focus()")
        key(browser, "Tab")
        assert texts(browser, ".tip div") == [f"0.05 train at {last}"]
        for name in ("Home", "ArrowLeft", "ArrowRight"):
            key(browser, name)
        assert texts(browser, ".tip div") == [f"0.5 train at {second}"]
    key(browser, "Tab")
    assert texts(browser, ".tip div") == texts(browser, ".chart:nth-child(2) .tip div") == ["-20 train at 20 min"]
    key(browser, "Escape")
    assert texts(browser, ".tip div") == []
    box = browser.evaluate("document.querySelector('.plot').getBoundingClientRect().toJSON()")
    browser.call("Input.dispatchMouseEvent", type="mouseMoved", x=box["right"] - 2, y=box["top"] + 100)
    assert texts(browser, ".tip div") == ["0.05 train at 20 min"]
    browser.call("Input.dispatchMouseEvent", type="mouseMoved", x=0, y=0)


def write_submissions(folder, tests, **solved):
    """Tasks with these numbers of test inputs, and submissions that get the first so many of each right."""
    pair = {"input": [[1]], "output": [[2]]}
    write_json(folder / "tasks.json", {f"t{at}": {"train": [pair], "test": [pair] * n} for at, n in enumerate(tests)})
    for name, counts in solved.items():
        answers = {
            f"t{at}": [{"attempt_1": [], "attempt_2": [[2 * (test < right)]]} for test in range(tests[at])]
            for at, right in enumerate(counts)
        }
        write_json(folder / name, answers)
    return [folder / name for name in solved]


def test_a_search_says_what_the_filter_hides_and_where_else_a_task_is(browser, show, tmp_path):
    show(write_run(tmp_path / "run"), *write_submissions(tmp_path, [1], a=[1]), tasks=tmp_path / "tasks.json")
    press(browser, "solved")
    search(browser, "far.json")
    assert texts(browser, ".search-status p") == ["The verdict filter hides 1 matching task (Wrong)."]
    click(browser, ".search-status button")
    assert (texts(browser, ".task h3"), texts(browser, ".search-status p")) == (["far"], [])
    search(browser, "t0")
    click(browser, ".search-status button")
    assert texts(browser, ".task h3") == ["t0"]
    search(browser, "nothing")
    assert texts(browser, ".search-status p") == ["No task matches."]
    assert "no task in common" in texts(browser, "#comparison .note")[0]


def test_two_submissions_are_compared_task_by_task(browser, show, tmp_path):
    tests = [3, 3, 2] + [1] * 11
    paths = write_submissions(tmp_path, tests, a=[3, 2, 1] + [1] * 9 + [0, 0], b=[1, 1, 1] + [0] * 8 + [1, 1])
    show(*paths, tasks=tmp_path / "tasks.json")
    assert texts(browser, "nav a") == ["Scores", "Comparison", "Tasks"]
    assert texts(browser, ".score td")[:3] == ["1 to 10", "14", "79.8%"]
    assert texts(browser, ".conclusion") == [
        "On 14 tasks in common. The first does better on 10 tasks and the second on 1. "
        "That is more than chance (exact sign test, p = 0.012)."  # 2 * (1 + 11) / 2**11
    ]
    ahead = ["t0 (3/3 against 1/3)", "t10", *(f"t{at}" for at in range(3, 10)), "t1 (2/3 against 1/3)"]
    assert texts(browser, ".ahead:first-child button") == ahead
    assert "lacks 1 of these tasks" in texts(browser, "#comparison .note")[0]
    click(browser, ".ahead:last-child button")
    assert (texts(browser, ".task h3"), texts(browser, ".task .badge")) == (["t12"], ["Solved"])
    assert "Attempt 1 empty or not a grid" in texts(browser, ".task figcaption")
    for wins, losses in ((0, 0), (5, 0), (7, 7), (30, 16), (1000, 1100)):
        exact = 2 * sum(math.comb(wins + losses, k) for k in range(min(wins, losses) + 1)) / 2 ** (wins + losses)
        assert browser.evaluate(f"signTest({wins}, {losses})") == pytest.approx(min(1, exact), rel=1e-9)


def test_runs_are_compared_only_on_tasks_with_the_same_tests(browser, show, tmp_path):
    first, second = write_run(tmp_path / "a"), write_run(tmp_path / "b")
    pair = {"input": [[3, 4]], "output": [[0]]}
    edit_json(second / "tasks.json", far={"train": [pair], "test": [pair]})
    show(first, second)
    assert texts(browser, ".conclusion")[0].startswith("On 4 tasks in common. The first does better on 0 tasks")
    assert "within chance (exact sign test, p = 1)" in texts(browser, ".conclusion")[0]
    assert "Left out: 1 task of the first and 1 of the second" in texts(browser, "#comparison .note")[0]
