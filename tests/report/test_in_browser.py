import json
import math

import pytest

from arcring.files import write_json
from arcring.report.page import render
from tests.report.browser import CHROMIUM, Browser
from tests.report.runs import ATTEMPTS, MARKUP, edit_json, gather, make_blind, write_candidates, write_run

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
    browser.events.clear()

    def show(*runs, **inputs):
        page.write_bytes(render(gather(*runs, **inputs)))
        browser.open(page)
        browser.evaluate(f"document.getElementById('tasks').scrollIntoView(); {TWO_FRAMES}")

    yield show
    assert browser.heard("Runtime.exceptionThrown", "Log.entryAdded") == []
    assert {event["request"]["url"] for event in browser.heard("Network.requestWillBeSent")} == {page.as_uri()}
    browser.call("Emulation.clearDeviceMetricsOverride")
    browser.call("Emulation.setTouchEmulationEnabled", enabled=False)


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
    assert texts(browser, ".score td")[:3] == ["1 to 10", "14", "0.7976"]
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


def facts(browser, card):
    return dict(zip(texts(browser, f"{card} dt"), texts(browser, f"{card} dd"), strict=True))


def log_evaluation(run, **scores):
    with (run / "metrics.jsonl").open("a") as log:
        print(json.dumps({"kind": "evaluation", "step": 21, "name": "eval", **scores}), file=log)


def read_chart(browser, title):
    """The values at a chart's right edge."""
    return browser.evaluate(f"""{{
      const chart = [...document.querySelectorAll('.chart')].find((card) => card.textContent.startsWith({title!r}));
      chart.querySelector('.plot').dispatchEvent(new PointerEvent('pointermove', {{ clientX: innerWidth }}));
      [...chart.querySelectorAll('.tip div')].map((line) => line.textContent);
    }}""")


def write_full_run(folder):
    """A run with task networks, a leaked task and a backup of another evaluation."""
    run = write_run(folder)
    scores = {"score": 0.375, "fully_solved": 0.25, "tasks": 4, "leaked": {"tasks": 1, "score": 1.0}}
    scores |= {"by_solver": {"model": 0.125, "task_networks": 0.25}}
    sizes = [{"min_side": 1, "max_side": 10, "tasks": 4, "score": 0.375, "score_interval": [0.1, 0.8]}]
    edit_json(run / "results/eval/scores.json", **scores, by_size=sizes, leaked_ids=["second-try"], eval_only=False)
    write_json(run / "results/eval/scores.json.1", scores | {"step": 10, "eval_only": True})
    log_evaluation(run, **scores)
    return run


def test_the_models_own_score_is_the_headline_and_leaked_tasks_stand_apart(browser, show, tmp_path):
    show(write_full_run(tmp_path / "run"), write_run(tmp_path / "plain"))
    assert texts(browser, ".headline") == ["0.1250", "0.5000"]
    assert texts(browser, ".headline + *")[0] == "by the model alone on 4 tasks, 95% interval 0.0132 to 0.6042"
    beside = {"With task networks": "0.3750", "Task networks alone": "0.2500", "On 1 leaked task": "1.0000"}
    assert facts(browser, ".score:first-child").items() >= beside.items()
    assert texts(browser, ".score:first-child .note") == []
    other = "0.1250 alone, 0.3750 with task networks, 1.0000 on 1 leaked task"
    assert texts(browser, ".other") == [f"Step 10: {other} (scores.json.1, made by --eval-only)"]
    assert read_chart(browser, "Score")[1:5] == [
        f"{value} run eval {solver} at step 21"
        for solver, value in [
            ("model alone", "0.1250"),
            ("with task networks", "0.3750"),
            ("task networks alone", "0.2500"),
            ("leaked tasks", "1.0000"),
        ]
    ]
    assert texts(browser, ".conclusion")[0].startswith("On 4 tasks in common.")
    assert texts(browser, "button[value=solved]") == ["Solved 1"]
    press(browser, "leaked")
    assert (texts(browser, ".task h3"), texts(browser, ".task .badge")) == (["second-try"], ["Leaked", "Solved"])


def test_the_page_says_what_a_score_cannot_tell(browser, show, tmp_path):
    unknown, leaked = write_run(tmp_path / "unknown"), write_run(tmp_path / "leaked")
    edit_json(unknown / "results/eval/scores.json", protocol={"test_inputs_trained_on": None, "task_networks": 8})
    nothing = {"score": None, "fully_solved": None, "tasks": 0, "by_solver": {"model": None, "task_networks": None}}
    edit_json(leaked / "results/eval/scores.json", **nothing, leaked={"tasks": 5, "score": 0.5}, leaked_ids=[*ATTEMPTS])
    show(unknown, leaked)
    first, second = texts(browser, ".score")
    assert "Leaks are unknown" in first and "0.5000by the model with task networks" in first
    assert "no score, since every task has leaked" in second and "unknown" not in second
    assert facts(browser, ".score:last-child") == {"On 5 leaked tasks": "0.5000"}
    older = write_run(tmp_path / "older")
    edit_json(older / "results/eval/scores.json", protocol={"test_inputs_trained_on": 0})
    show(older)
    assert "Leaks are unknown" in texts(browser, ".score")[0]


def test_a_run_that_was_evaluated_without_solutions_is_scored_and_compared(browser, show, tmp_path):
    blind = write_run(tmp_path / "blind")
    show(blind, write_run(tmp_path / "other"), tasks=make_blind(blind))
    assert texts(browser, ".headline") == ["0.5000", "0.5000"]
    assert texts(browser, "button[value=solved]") == ["Solved 2"]
    assert texts(browser, ".conclusion")[0].startswith("On 5 tasks in common.")


def test_a_score_reads_as_on_the_console_wherever_it_stands(browser, show, tmp_path):
    # These tasks score 5/32 = 0.15625, a tie. Added one by one, their shares come to a little more.
    tests, solved = [3] * 9 + [1] * 23, [2, 2, 2, 1, 1, 1, 2, 2, 2] + [0] * 23
    paths, run = write_submissions(tmp_path, tests, a=solved, b=solved), write_run(tmp_path / "run")
    show(*paths, tasks=tmp_path / "tasks.json")
    assert texts(browser, ".headline") == [texts(browser, ".score td")[2]] * 2 == ["0.1562"] * 2
    assert texts(browser, ".ahead .row .quiet") == ["0.1562 on these tasks"] * 2
    values = [solved / tasks for tasks in (32, 160, 800, 4000, 77) for solved in range(tasks + 1)]
    assert browser.evaluate(f"{values}.map(scoreText)") == [f"{value:.4f}" for value in values]
    edit_json(run / "results/eval/scores.json", score=0.020249, validation={"loss": 0.20249})
    log_evaluation(run, score=0.020249)
    log_evaluation(run, kind="validation", loss=0.20249)
    show(run)
    assert texts(browser, ".headline")[0] == read_chart(browser, "Score")[0].split()[0] == "0.0202"
    assert facts(browser, ".score")["Validation loss"] == read_chart(browser, "Loss")[1].split()[0] == "0.202"


def test_outvoted_tasks_have_a_filter_and_show_their_right_candidate(browser, show, tmp_path):
    (tasks, submission, candidates), run = write_candidates(tmp_path), write_run(tmp_path / "run")
    edit_json(run / "results/eval/scores.json", ceiling=0.7)
    show(submission, run, tasks=tasks, candidates=[candidates])
    for card, lost in {".score:first-child": "0.3750", ".score:last-child": "0.2000"}.items():
        assert facts(browser, card)["Lost in the vote"] == lost
    assert texts(browser, ".outcomes")[0].startswith("Of 5 test inputs: 1 solved, 2 outvoted")
    press(browser, "outvoted")
    assert (texts(browser, "[aria-pressed=true]")[-1], texts(browser, ".task h3")) == ("Outvoted 2", ["deep", "third"])
    captions = [(text.split()[1], text.split()[-1]) for text in texts(browser, ".candidates figcaption")]
    assert captions[:8] == [(str(rank), "size") for rank in range(3, 11)]
    assert captions[8:] == [("1,501", "right"), ("3", "right"), ("4", "wrong")]
    assert texts(browser, ".test .support")[2:4] == ["4 votes, log p -0.5", "rescored log p -1.25"]
    assert texts(browser, ".candidates .support")[8] == "500 votes, log p -0.5"
    assert "Other candidates (1,989 more not shown)" in texts(browser, ".task .label")


def use_phone(browser, width=320):
    browser.call("Emulation.setDeviceMetricsOverride", width=width, height=700, deviceScaleFactor=1, mobile=True)
    browser.call("Emulation.setTouchEmulationEnabled", enabled=True)


def touch(browser, *points):
    """Put a finger down at the first point, slide it over the others and lift it."""
    for index, (x, y) in enumerate(points):
        kind = "touchMove" if index else "touchStart"
        browser.call("Input.dispatchTouchEvent", type=kind, touchPoints=[{"x": x, "y": y}])
    browser.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
    browser.evaluate(TWO_FRAMES)


def test_a_finger_reads_a_curve_and_the_value_stays_until_the_next_touch(browser, show, tmp_path):
    use_phone(browser)
    show(write_run(tmp_path / "run"))
    browser.evaluate(f"document.querySelector('.plot').scrollIntoView(); {TWO_FRAMES}")
    box = browser.evaluate("document.querySelector('.plot').getBoundingClientRect().toJSON()")
    left, right, y = box["left"] + 2, box["right"] - 2, box["top"] + 100
    touch(browser, (left, y))
    assert texts(browser, ".tip div") == ["1 train at step 1"]
    touch(browser, (left, y), (left + 100, y), (right, y))
    assert texts(browser, ".tip div") == ["0.05 train at step 20"]
    touch(browser, (2, y))
    assert texts(browser, ".tip div") == []


@pytest.mark.parametrize("width", [320, 720, 860])
def test_nothing_is_cut_off_in_a_narrow_window(browser, show, tmp_path, width):
    runs = [write_full_run(tmp_path / f"{'a_long_name_' * 4}{number}") for number in range(3)]
    edit_json(runs[0] / "config.json", settings={"train_data": ["/a/long/path" * 12]})
    use_phone(browser, width)
    show(*runs)
    browser.evaluate(f"for (const card of document.querySelectorAll('details')) card.open = true; {TWO_FRAMES}")
    assert len(texts(browser, "table")) == 8
    cut_off = browser.evaluate(f"""[...document.querySelectorAll('body *:not(svg *, select, option)')]
      .filter((node) => node.getBoundingClientRect().right > {width} || node.scrollWidth > node.clientWidth + 1)
      .map((node) => node.outerHTML.slice(0, 80))""")
    assert cut_off == []


def go(browser, steps):
    browser.evaluate(f"new Promise((done) => {{ onpopstate = done; history.go({steps}); }}).then(() => {TWO_FRAMES})")


def test_back_leaves_the_task_and_the_filter_stays(browser, show, tmp_path):
    paths = write_submissions(tmp_path, [1] * 12, a=[1, 0] + [1] * 10, b=[0, 1] + [0] * 9 + [1])
    show(*paths, tasks=tmp_path / "tasks.json")
    press(browser, "near_miss")
    assert texts(browser, ".task h3") == ["t1"]
    press(browser, "solved")
    browser.evaluate(
        "{ const menu = document.querySelector('#tasks select'); menu.selectedIndex = 1; menu.onchange() }"
    )
    assert texts(browser, ".task h3") == ["t1", "t11"]
    place = browser.evaluate(f"document.querySelector('.ahead').scrollIntoView(); {TWO_FRAMES}.then(() => scrollY)")
    click(browser, ".ahead:last-child button")
    assert texts(browser, ".task h3") == ["t1"] and browser.evaluate("scrollY") > place
    go(browser, -1)
    assert (texts(browser, ".task h3"), browser.evaluate("scrollY")) == (["t1", "t11"], place)
    go(browser, 1)
    assert texts(browser, ".task h3") == ["t1"]
    click(browser, ".search-status button")
    search(browser, "11")
    assert texts(browser, ".task h3") == ["t11"]
    go(browser, -1)
    click(browser, "nav a")
    browser.reload()
    assert (texts(browser, ".task h3"), texts(browser, "[aria-pressed=true]")) == (["t1", "t11"], ["Solved 2"])


# WCAG's contrast of each text against the backgrounds behind it, which a canvas blends as the page does.
LOWEST_CONTRAST = """{
  const pen = document.createElement('canvas').getContext('2d', { willReadFrequently: true });
  const luminance = (paints) => {
    for (const paint of paints) Object.assign(pen, { fillStyle: paint }).fillRect(0, 0, 1, 1);
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...pen.getImageData(0, 0, 1, 1).data].map((value) => linear(value / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const contrast = (node) => {
    const { color, fill } = getComputedStyle(node);
    const both = [luminance(behind(node)), luminance([...behind(node), node instanceof SVGElement ? fill : color])];
    return (Math.max(...both) + 0.05) / (Math.min(...both) + 0.05);
  };
  const hasText = (node) => [...node.childNodes].some((child) => child instanceof Text && child.data.trim());
  const nodes = [...document.querySelectorAll('header *, main *')].filter(hasText);
  nodes.map((node) => [contrast(node), node.outerHTML]).sort(([a], [b]) => a - b)[0];
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(browser, show, tmp_path, scheme):
    browser.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
    show(write_full_run(tmp_path / "a"), write_run(tmp_path / "b"))
    tones = set(browser.evaluate("[...document.querySelectorAll('.badge')].map((badge) => badge.dataset.tone)"))
    assert tones >= {"solved", "near_miss", "wrong", "wrong_size", "leaked", "running", "start"}
    contrast, where = browser.evaluate(LOWEST_CONTRAST)
    assert contrast >= 4.5, where
