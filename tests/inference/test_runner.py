import errno
import json
import os
import re
import signal
import time
from collections import Counter
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from arcring.config.settings import InferenceSettings
from arcring.data.batches import never_cancel
from arcring.errors import ArcringError, UserError
from arcring.inference import adaptation, plan
from arcring.inference.adaptation import FEWEST_STEPS, Cost, Seconds, Steps, TimeBudget
from arcring.inference.journal import Job, Journal
from arcring.inference.options import AdaptationSettings
from arcring.inference.runner import Runner
from arcring.inference.voting import as_grid, as_text
from arcring.models.grid.family import GridFamily
from arcring.runtime import stopping
from arcring.runtime.stopping import Reason, Stopped, StopSignal
from arcring.runtime.world import World, join_world
from arcring.tasks.sources import load_source
from arcring.tasks.submission import as_json
from arcring.tasks.task import Pair, Task, TaskSet
from tests import own_code
from tests.inference.examples import random_model, random_tasks
from tests.ranks import run_ranks

ALONE = World(torch.device("cpu"))
SETTINGS = InferenceSettings(views=10, rescore_views=2, rescore_candidates=3, generate_tokens=400)


def loaded_from(settings=SETTINGS, **options):
    loaded = random_model(neighbours=True, **options)
    return replace(loaded, settings=replace(loaded.settings, inference=settings))


def answer(world=ALONE, tasks=None, stop_signal=None, journal=None, identity="weights", progress=None, **model):
    runner = Runner([loaded_from(**model)], tasks or random_tasks(), world, None, stop_signal, journal, identity)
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
    stopping.SECONDS_BETWEEN_ROUNDS = 0.01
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
        ranks = stopping.Watcher(world, None)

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
    file.write_text('{"format": 3, "results": {}}\n')
    with pytest.raises(UserError, match="format 3"):
        answer(journal=journal)


def test_finished_work_forgets_only_its_own_journal_and_a_run_also_those_of_weights_that_it_has_left(tmp_path):
    works = [("a", "new"), ("b", "new"), ("c", "old")]
    journals = [Journal(tmp_path / "journal", work * 16, weights) for work, weights in works]
    for journal in journals:
        journal.append({Job("answer", "task"): 1})
    journals[0].forget()
    assert [bool(journal.read()) for journal in journals] == [False, True, True]
    journals[0].forget(also_other_weights=True)
    assert [bool(journal.read()) for journal in journals] == [False, True, False]
    journals[1].forget()
    assert not (tmp_path / "journal").exists()


def test_every_test_input_gets_two_attempts_and_too_large_ones_are_counted():
    large = Task("large", [], [Pair(np.ones((6, 2), np.uint8), None), Pair(np.ones((2, 2), np.uint8), None)])
    tasks = TaskSet.from_tasks([*random_tasks(2), large, Task("no tests", random_tasks(2)[1].demos, [])])
    assert ("large", 0) not in plan.Plan([loaded_from()], tasks).questions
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
    tasks = random_tasks(3)
    null = plain(answer(tasks=tasks, task_embedding=True))[1]
    warnings.clear()
    mixed = plain(answer(tasks=tasks, task_embedding=True, task_rows={"other": 1, tasks.keys[1]: 2}))[1]
    assert [mixed[task] == null[task] for task in tasks.ids] == [True, False, True]
    assert len(warnings) == 1 and "2 tasks" in warnings[0]


def first_batches(loaded, tasks):
    stages = islice(plan.Plan([loaded], tasks).stages({}), 2)
    return [item.data for stage in stages for item in stage(never_cancel) if item.data.rows]


def journal_of(folder):
    lines = next(folder.iterdir()).read_text().splitlines()
    return {Job(*job): result for line in lines for job, result in json.loads(line)["results"]}


def test_every_test_input_gets_one_view_before_any_gets_two():
    views = [job.view for batch in first_batches(loaded_from(), random_tasks()) for job in batch.jobs]
    assert [view == 0 for view in views] == [True] * 7 + [False] * 63


@pytest.mark.parametrize(("views", "upright"), [(1, 0), (2, 1), (12, 3)])
def test_the_upright_copy_gets_its_share_of_the_views(views, upright):
    options = {"task_embedding": True, "upright_share": 0.25, "settings": replace(SETTINGS, views=views)}
    tasks = random_tasks(3).select([2])
    seen = [row.episode for batch in first_batches(loaded_from(**options), tasks) for row in batch.rows]
    assert len(seen) == views and [each.view.dihedral for each in seen if each.upright] == [0] * upright
    assert not np.array_equal(*answer(tasks=tasks, **options).submission["t2"][0])


def test_the_batches_of_a_gpu_give_the_same_answers(expected, monkeypatch):
    monkeypatch.setattr(plan, "uses_graphs", lambda loaded: True)
    assert first_batches(loaded_from(), random_tasks())[0].buckets.shapes
    assert plain(answer()) == expected


def test_a_view_that_cannot_be_undone_casts_no_vote_and_one_that_does_not_fit_rescores_nothing(tmp_path):
    tasks = random_tasks(side=3)
    answers = answer(tasks=tasks, augment=own_code.border, journal=tmp_path)
    results = journal_of(tmp_path)
    votes = {job: vote for job, vote in results.items() if job.kind == "answer"}
    assert [] in votes.values() and any(vote for job, vote in votes.items() if job.view)
    for task, tests in answers.candidates.items():
        for index, grids in enumerate(tests):
            voted = {vote[0][0] for job, vote in votes.items() if vote and (job.task, job.test) == (task, index)}
            assert len(grids) >= 2 and (len(voted) == 1 or set(map(as_text, grids)) == voted)
    framed = [
        (results[job] or {}, results[job._replace(view=0)] or {})
        for job in results
        if job.kind == "rescore" and job.view
    ]
    for scores, unframed in framed:
        fit = all(max(as_grid(grid).shape) <= 3 for grid in unframed)
        assert scores.keys() == (unframed.keys() if fit else set())
    assert any(unframed and not scores for scores, unframed in framed)


@pytest.mark.parametrize("model_class", [None, own_code.Everything, own_code.ForwardOnly, own_code.Looped])
@pytest.mark.parametrize(("precision", "rank"), [("float32", 0), ("bfloat16", 0), ("bfloat16", 4)])
def test_any_model_adapts_with_the_runs_own_loss(model_class, precision, rank):
    def pull_to_seven(logits, targets, tokens):
        return {"seven": F.cross_entropy(logits, targets.where(targets >= 10, 7), reduction="none")}

    options = {"model_class": model_class, "loss": pull_to_seven, "precision": precision, "recolour_rate": 0}
    loaded = loaded_from(replace(SETTINGS, views=2), task_embedding=True, dropout=0, **options)
    settings = AdaptationSettings(adapt_steps=20, adapt_lora_rank=rank, adapt_lr=0.05, adapt_batch_size=4)
    runner = Runner([loaded], random_tasks(3).select([2]), ALONE, settings)
    runner.run()
    assert (runner.answers().submission["t2"][0][0] == 7).all()


def test_a_tasks_adapted_answers_do_not_depend_on_the_tasks_before_it():
    def solved(rows):
        loaded, settings = loaded_from(replace(SETTINGS, views=2)), AdaptationSettings(3, 2, 0.05, 2)
        runner = Runner([loaded], random_tasks(4).select(rows), ALONE, settings)
        runner.run()
        return [[(as_text(each.grid), *each[1:]) for each in test] for test in runner.answers().ranked["t3"]]

    assert solved([1, 2, 3]) == solved([3])


def test_searched_grids_vote_and_later_views_get_the_first_ones_answers_as_hints(tmp_path):
    settings = replace(SETTINGS, views=3, rescore_views=0, search_threshold=0.001)
    options = {"tasks": random_tasks(3, side=2).select([2]), "max_side": 2, "settings": settings}
    [candidates], results = answer(journal=tmp_path, **options).ranked["t2"], journal_of(tmp_path)
    votes = Counter(vote[0] for each in results.values() for vote in each)
    assert {as_text(each.grid): each.votes for each in candidates} == votes and votes.total() > 6
    _, later = plan.Plan([loaded_from(settings, max_side=2)], options["tasks"]).stages(results)
    leaders = sorted(results[Job("answer", "t2")], key=lambda vote: -vote[1])[: plan.HINTS]
    for row in (row for item in later(never_cancel) for row in item.data.rows):
        assert list(map(as_text, row.episode.hints)) == [vote[0] for vote in leaders]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_a_task_that_runs_out_of_memory_gets_a_cheaper_answer_and_is_named(error, expected, monkeypatch):
    warnings, logits, most = [], GridFamily.logits, 60
    monkeypatch.setattr("arcring.inference.runner.logger.warning", lambda text, *parts: warnings.append(text % parts))

    def limited(family, model, encoder, *rest):
        if len(encoder) > most:
            raise error
        return logits(family, model, encoder, *rest)

    monkeypatch.setattr(GridFamily, "logits", limited)
    assert plain(answer()) == expected and not warnings  # Smaller batches are enough.
    grid = np.ones((5, 5), np.uint8)
    tasks = TaskSet.from_tasks([Task("large", [Pair(grid, grid)] * 3, [Pair(grid, None)]), random_tasks(2)[1]])
    runner = Runner([loaded_from(replace(SETTINGS, views=2))], tasks, ALONE, AdaptationSettings(2, adapt_batch_size=1))
    runner.run()
    assert runner.answers().answered == 3 and runner.done == runner.total
    assert len(warnings) == 2 and re.fullmatch("1 task ran out of memory.*: large.", warnings[1])
    assert runner.summary() == (
        "Adapted 1 of 2 tasks, with 2 steps each. Answered 2 of 2 tasks under 2 views. Rescored 2 of 2 tasks."
    )


def test_work_that_is_planned_in_parts_gives_the_same_answers(monkeypatch):
    options = {"tasks": random_tasks(2), "settings": replace(SETTINGS, views=19, rescore_views=9)}
    whole = plain(answer(**options))
    monkeypatch.setattr(plan, "EPISODES_PER_PART", 20)
    assert plain(first_progress(**options)[1]) == whole


def test_the_most_views_on_400_tasks_are_planned_only_when_due_and_planning_can_be_stopped(monkeypatch):
    drawn, draw, stop_signal = [], plan.draw_query_episodes, StopSignal()

    def counted(*arguments):
        for episode in draw(*arguments):
            drawn.append(1)
            stop_signal.signalled = Reason.PREEMPTION if len(drawn) >= 100 else Reason.NONE
            yield episode

    monkeypatch.setattr(plan, "draw_query_episodes", counted)
    loaded = loaded_from(replace(SETTINGS, views=100_000, rescore_views=100_000), max_side=30)
    tasks = load_source("arc1:eval")
    runner = Runner([loaded], tasks, ALONE, AdaptationSettings(), stop_signal)
    assert not drawn and runner.total == 200_000 * tasks.test_counts.sum()
    with pytest.raises(Stopped):
        runner.run()
    assert len(drawn) == 100 and len(runner.answers().submission) == 400
    drawn.clear()
    only_one_view = loaded_from(loaded.settings.inference, context_pairs=0, symmetries="none", recolour_rate=0)
    assert sum(len(batch.jobs) for batch in first_batches(only_one_view, random_tasks())) == 7 and len(drawn) == 7 * 8


def test_only_the_grids_with_most_votes_are_rescored():
    def rescored(**changes):
        ranked = answer(tasks=random_tasks(3), settings=replace(SETTINGS, **changes)).ranked
        return [
            {as_text(each.grid): each.rescored_log_probability is not None for each in test}
            for tests in ranked.values()
            for test in tests
        ]

    by_votes = rescored(rescore_views=0)
    assert min(map(len, by_votes)) > SETTINGS.rescore_candidates
    for counted, grids in zip(by_votes, rescored(), strict=True):
        assert {grid for grid in grids if grids[grid]} == set(list(counted)[: SETTINGS.rescore_candidates])


def test_members_of_different_shapes_vote_and_rescore_together(tmp_path):
    tasks, settings = random_tasks(3), replace(SETTINGS, views=3)
    large = Task("large", tasks[2].demos, [Pair(np.ones((6, 2), np.uint8), None)])
    tasks = TaskSet.from_tasks([*tasks, large])
    members = [loaded_from(settings), loaded_from(settings, width=24, objects=True, task_embedding=True, max_side=6)]

    def ranked(members):
        runner = Runner(members, tasks, ALONE)
        runner.run()
        return [test for tests in runner.answers().ranked.values() for test in tests]

    def votes(candidates):
        return Counter({as_text(each.grid): each.votes for each in candidates if each.votes})

    for both, first, second in zip(ranked(members), ranked(members[:1]), ranked(members[1:]), strict=True):
        assert votes(both) == votes(first) + votes(second)
    runner = Runner(members, tasks, ALONE, journal_folder=tmp_path)
    runner.run()
    results, shared = journal_of(tmp_path), 0
    for task in ("t0", "t2"):
        for each in runner.answers().ranked[task][0]:
            jobs = [Job("rescore", task, member=member, view=view) for member in (0, 1) for view in (0, 1)]
            scores = [results[job].get(as_text(each.grid)) for job in jobs]
            if None not in scores:
                shared += each.rescored_log_probability == pytest.approx(np.mean(scores))
    assert shared >= 3


@pytest.mark.parametrize(
    ("steps", "given", "task_embedding", "scale"),
    [(1, None, True, 20), ("auto", None, True, 20), ("auto", None, False, 2), ("auto", 5, True, 5), (1, 0, True, 0)],
)
def test_the_tables_adapt_faster_with_a_task_embedding(steps, given, task_embedding, scale):
    loaded = loaded_from(task_embedding=task_embedding, embedding_lr_scale=2.0, weight_decay=0.0, optimizer="adamw")
    settings = AdaptationSettings(steps, adapt_lr=0.01, adapt_batch_size=2, adapt_embedding_lr_scale=given)
    adapted = adaptation.adapt(loaded, random_tasks(4).select([3]), settings, Steps(1), never_cancel)
    moved = {  # Adam's first step moves a weight by the rate.
        name: (weight - loaded.weights[name]).abs().max().item()
        for name, weight in adapted.model.named_parameters()
        if "task" not in name
    }
    tables = max(distance for name, distance in moved.items() if "embedding" in name)
    others = max(distance for name, distance in moved.items() if "embedding" not in name)
    assert tables == pytest.approx(scale * others, rel=0.01)


def test_a_large_batch_of_adaptation_is_split_and_learns_the_same(monkeypatch):
    loaded, checks = loaded_from(dropout=0, epsilon=1.0, grad_clip=0), []
    settings = AdaptationSettings(adapt_lr=0.1, adapt_batch_size=7)

    def weights():
        adapted = adaptation.adapt(loaded, random_tasks(4).select([3]), settings, Steps(2), lambda: checks.append(1))
        return torch.nn.utils.parameters_to_vector(adapted.model.parameters())

    whole = weights()
    assert len(checks) == 2 and (whole - torch.nn.utils.parameters_to_vector(loaded.model.parameters())).norm() > 0.01
    monkeypatch.setattr(adaptation, "EPISODES_PER_MICRO_BATCH", 3)
    monkeypatch.setattr(adaptation, "CPU_PASS_TOKENS", 1)
    torch.testing.assert_close(weights(), whole)
    assert len(checks) == 2 + 2 * 7


@pytest.mark.parametrize("slowdown", [0.5, 1, 1.8])
def test_a_time_limit_is_used_up_and_gives_tasks_of_different_costs_as_many_steps(slowdown, monkeypatch):
    """On a simulated clock, where answering takes `slowdown` times as long as it did when it was timed."""
    costs, now, steps = [Cost(size, 2 * size) for size in range(1, 21)], 0.0, []
    budget = TimeBudget(costs)
    monkeypatch.setattr("arcring.inference.adaptation.time", SimpleNamespace(monotonic=lambda: now))
    budget.note_answering(0, 0.1 * costs[0].answering)
    for number, cost in enumerate(costs):
        length, places = Seconds(budget.training_seconds(number, 300 - now)), []
        for place in length.schedule():
            now += 0.01 * cost.training
            places.append(place)
        now += 0.1 * slowdown * cost.answering
        budget.note_answering(number, 0.1 * slowdown * cost.answering)
        assert places == sorted(places) and places[-1] == length.total
        steps.append(length.steps)
    assert 285 < now < 300 and max(steps) < 1.25 * min(steps)
    assert len(list(Seconds(0).schedule())) == FEWEST_STEPS
