import errno
import os
import signal
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from arcring.config.settings import InferenceSettings, Settings
from arcring.errors import ArcringError, UserError
from arcring.inference import plan
from arcring.inference.journal import Journal, forget_journal
from arcring.inference.loading import LoadedModel
from arcring.inference.runner import Runner
from arcring.runtime import heartbeat
from arcring.runtime.stopping import Reason, Stopped, StopSignal
from arcring.runtime.world import World, join_world
from arcring.tasks.submission import as_json
from arcring.tasks.task import Pair, Task, TaskSet
from tests.inference.examples import random_model, random_tasks
from tests.ranks import run_ranks

ALONE = World(torch.device("cpu"))
SETTINGS = InferenceSettings(views=10, rescore_views=2, rescore_candidates=3, generate_tokens=400)


def loaded_from(model=None, settings=SETTINGS, task_rows=None):
    model = model or random_model(neighbours=True)
    return LoadedModel(
        Settings(model=model.settings, inference=settings), model.state_dict(), task_rows or {}, ALONE.device
    )


def answer(world=ALONE, tasks=None, stop_signal=None, journal=None, identity="weights", progress=None, **model):
    runner = Runner(loaded_from(**model), tasks or random_tasks(), world, None, stop_signal, journal, identity)
    runner.run(lambda done: progress and progress(done, runner.total))
    return runner.answers()


def plain(answers):
    candidates = {
        task: [[grid.tolist() for grid in test] for test in tests] for task, tests in answers.candidates.items()
    }
    return as_json(answers.submission), candidates


def first_progress(**changes):
    seen = []
    answers = answer(progress=lambda *state: seen.append(state), **changes)
    assert seen[-1][0] == seen[-1][1]
    return seen[0][0], answers


@pytest.fixture(scope="module")
def expected():
    return plain(answer())


def work_on_ranks(folder):
    """Answer; then stop for a signal to the last rank; then fail for a full disk on it."""
    heartbeat.SECONDS_BETWEEN_ROUNDS = 0.0
    stop_signal = StopSignal()
    stop_signal.catch_signals()
    with join_world("cpu", threads=1) as world:
        outcomes = [plain(answer(world))]
        last = world.rank == world.size - 1

        def interrupt(done, total):
            if last and done > total // 5:
                os.kill(os.getpid(), signal.SIGTERM)

        with pytest.raises(Stopped) as stop:
            answer(world, stop_signal=stop_signal, journal=folder / "stopped", progress=interrupt)

        def full_disk(*_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if last:
            Journal.append = full_disk
        with pytest.raises(ArcringError, match="No space left"):
            answer(world, journal=folder / "full")
        return *outcomes, stop.value.reason, world.gather(world.rank)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_agree_on_answers_stops_and_failures(ranks, expected, tmp_path):
    assert run_ranks(work_on_ranks, ranks, tmp_path) == [(expected, Reason.PREEMPTION, list(range(ranks)))] * ranks
    done, resumed = first_progress(journal=tmp_path / "stopped")
    assert 0 < done < 84
    assert plain(resumed) == expected


def outlast_the_timeout():
    with join_world("cpu", timeout=2, threads=1) as world:
        ranks = heartbeat.Heartbeat(world, None)

        def work():
            for _ in range(300 * world.rank):
                time.sleep(0.01)
                ranks.check_cancel()

        started = time.monotonic()
        ranks.run(work)
        return time.monotonic() - started


def test_a_finished_rank_waits_longer_than_the_timeout():
    assert min(run_ranks(outlast_the_timeout, 2)) > 2.5


def test_a_journal_serves_only_the_same_work_and_survives_a_torn_line(expected, tmp_path):
    journal = tmp_path / "journal"
    assert first_progress(journal=journal)[0] == 0
    (file,) = journal.iterdir()
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2] + b"\0\xff")
    done, resumed = first_progress(journal=journal)
    assert done > 0 and plain(resumed) == expected
    for change in ({"identity": "other"}, {"tasks": random_tasks(2)}, {"settings": replace(SETTINGS, views=2)}):
        assert first_progress(journal=journal, **change)[0] == 0
    file.write_text('{"format": 2, "results": {}}\n')
    with pytest.raises(UserError, match="format 2"):
        answer(journal=journal)
    forget_journal(journal)
    assert not journal.exists()


def test_every_test_input_gets_two_attempts_and_too_large_ones_are_counted():
    large = Task("large", [], [Pair(np.ones((6, 2), np.uint8), None), Pair(np.ones((2, 2), np.uint8), None)])
    tasks = TaskSet.from_tasks([*random_tasks(2), large, Task("no tests", random_tasks(2)[1].demos, [])])
    assert plan.GenerationPlan(loaded_from(), tasks, SETTINGS).too_large == 1
    answers = answer(tasks=tasks, settings=InferenceSettings(views=1))
    assert answers.candidates["large"][0] == []
    assert {task: len(entries) for task, entries in answers.submission.items()} == {
        task.id: len(task.tests) for task in tasks
    }
    placeholder, *others = [entry for entries in answers.submission.values() for entry in entries]
    assert [grid.tolist() for grid in placeholder] == [[[0, 0], [0, 0]]] * 2
    assert not any(np.array_equal(*attempts) for attempts in others)


def test_a_task_uses_its_row_and_an_unknown_one_the_null_row(monkeypatch):
    warnings = []
    monkeypatch.setattr("arcring.inference.runner.logger.warning", lambda text, *parts: warnings.append(text % parts))
    tasks, model = random_tasks(3), random_model(task_embedding=True)
    null = plain(answer(tasks=tasks, model=model, task_rows=dict.fromkeys(tasks.keys, 0)))[1]
    mixed = plain(answer(tasks=tasks, model=model, task_rows={tasks.keys[1]: 2}))[1]
    assert [mixed[task] == null[task] for task in tasks.ids] == [True, False, True]
    assert len(warnings) == 1 and "2 tasks" in warnings[0]


def test_every_test_input_gets_one_view_before_any_gets_two():
    work = plan.GenerationPlan(loaded_from(), random_tasks(), SETTINGS).generation_work()
    keys = [key for item in work for key in item.keys]
    assert [key.endswith("/g0") for key in keys] == [True] * 7 + [False] * 63


@pytest.mark.parametrize(("views", "upright"), [(1, 0), (2, 1), (12, 3)])
def test_the_upright_copy_gets_its_share_of_the_views(views, upright, monkeypatch):
    seen, generate = [], plan.generate
    monkeypatch.setattr(plan, "generate", lambda model, each, *rest: seen.extend(each) or generate(model, each, *rest))
    model, tasks = random_model(task_embedding=True, upright_share=0.25), random_tasks(3).select([2])
    answers = answer(tasks=tasks, model=model, settings=replace(SETTINGS, views=views))
    assert len(seen) == views and [each.view.dihedral for each in seen if each.upright] == [0] * upright
    assert not np.array_equal(*answers.submission["t2"][0])
