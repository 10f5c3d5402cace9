import contextlib
import logging
import os
import pty
import re
import subprocess
import sys
import termios
import time

import pytest

from arcring.telemetry import console

STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "
JOB = """
import logging, sys
from arcring.telemetry.console import Progress, configure_logging
configure_logging(True)
with Progress(3, 0, "train", "step") as progress:
    for step in (1, 2, 3):
        progress.update(step, loss=1 / step)
        logging.getLogger("arcring.job").info("saved %d", step)
        logging.getLogger("arcring.job").warning("slow %d", step)
assert "torch" not in sys.modules
"""


@pytest.fixture(autouse=True)
def package_logger():
    package = logging.getLogger("arcring")
    before = list(package.handlers), package.level, package.propagate
    yield package
    package.handlers, level, package.propagate = before
    package.setLevel(level)


def test_the_main_rank_prints_each_message_once_with_its_time(package_logger, capsys):
    console.configure_logging(True)
    console.configure_logging(True)
    with console.phase("data"):
        package_logger.warning("careful")
    out, err = capsys.readouterr()
    assert re.fullmatch(STAMP + r"data: \d+\.\d s\n", out)
    assert re.fullmatch(STAMP + "warning: careful\n", err)


def test_a_silence_is_broken_by_what_is_under_way(capsys, monkeypatch):
    def wait_for(pattern):
        deadline = time.monotonic() + 30
        while not re.search(pattern, capsys.readouterr().out):
            assert time.monotonic() < deadline, pattern
            time.sleep(0.01)

    monkeypatch.setattr(console, "LONGEST_SILENCE_S", 0.05)
    console.configure_logging(True)
    with console.Progress(9, 4, "train", "step"):
        with console.activity("validation"):
            wait_for(r"still working: validation \(\d+ s\)")
        wait_for("still working: train step 4/9 done")
    wait_for("still working\n")


def test_other_ranks_are_silent_even_on_a_terminal(package_logger, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    console.configure_logging(False)
    with console.phase("data"), console.Progress(1, 0, "train", "step") as progress:
        package_logger.error("bad")
        progress.update(1)
    assert capsys.readouterr() == ("", "")


def test_a_log_file_gets_the_first_line_the_last_and_one_every_few_seconds(capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(console.time, "monotonic", lambda: clock[0])
    console.configure_logging(True)
    with console.Progress(200, 100, "train", "step") as progress:
        for step in range(101, 109):
            clock[0] += 20 if step == 101 else 1
            progress.update(step, loss=0.123456, speed=12345.6, absent=None)
    lines = [re.sub(STAMP, "", line) for line in capsys.readouterr().out.splitlines()]
    assert [line.split()[2] for line in lines] == ["101/200", "106/200", "108/200"]
    assert lines[1] == "train step 106/200  loss 0.1235  speed 12,346  01:34 left"


def test_work_can_name_its_size_after_it_has_begun(capsys):
    console.configure_logging(True)
    with console.Progress(0, 0, "evaluate", "answer") as progress:
        for done in (0, 1, 2, 3, 3):
            progress.report(done, 3)
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["0/3", "3/3"]


def test_a_terminal_gets_a_bar_that_messages_do_not_break():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    job = subprocess.Popen([sys.executable, "-c", JOB], stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert job.wait(60) == 0
    *messages, bar = [line.split("\r")[-1] for line in shown.decode().split("\r\n") if line]
    assert [bool(re.fullmatch(STAMP + r"(saved|warning: slow) \d", line)) for line in messages] == [True] * 6
    assert re.match(r"train: 100%.* 3/3 .*loss 0\.3333", bar)


def test_a_closed_pipe_does_not_stop_the_job():
    reader, writer = os.pipe()
    os.close(reader)
    job = subprocess.run([sys.executable, "-c", JOB], stdout=writer, stderr=writer, timeout=60)
    os.close(writer)
    assert job.returncode == 0


def test_a_line_names_no_total_until_there_is_one(capsys):
    console.configure_logging(True)
    with console.Progress(0, 0, "train", "step") as progress:
        progress.update(1)
    assert capsys.readouterr().out.endswith(" train step 1\n")
