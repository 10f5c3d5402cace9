import pytest

from arcring.files import write_json
from arcring.report.page import gather, render
from tests.report.browser import CHROMIUM, Browser
from tests.report.runs import MARKUP, write_run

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

    def show(*runs):
        page.write_bytes(render(gather(runs)))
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
    write_json(run / "tasks.json", {f"t{index}": {"train": pairs, "test": pairs} for index in range(400)})
    submission = {f"t{index}": [{"attempt_1": grid, "attempt_2": grid}] for index in range(400)}
    write_json(run / "results/eval/submission.json", submission)
    show(run)
    assert len(texts(browser, ".task")) == 400
    assert 0 < len(texts(browser, ".task.drawn")) < 30
    browser.evaluate(f"document.querySelector('.task:last-child').scrollIntoView(); {TWO_FRAMES}")
    assert len(texts(browser, ".task:last-child canvas")) == 6


def test_runs_with_little_to_show_still_make_a_page(browser, show, tmp_path):
    write_json(tmp_path / "new/config.json", {"format": 1})
    bare = write_run(tmp_path / "bare", steps=1)
    (bare / "results/eval/scores.json").unlink()
    show(tmp_path / "new", bare)
    assert texts(browser, "#runs h3") == ["new", "bare"]
    assert set(texts(browser, ".task .badge")) == {"Not scored"}
    assert [text.split()[0] for text in texts(browser, ".task:first-of-type figcaption")] == ["Attempt"] * 2
    assert not browser.evaluate("/NaN|undefined|Infinity/.test(document.querySelector('main').innerHTML)")
