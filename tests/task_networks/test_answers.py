from dataclasses import replace

import numpy as np
import pytest
import torch

from arcring.config.settings import InferenceSettings
from arcring.data.batches import never_cancel
from arcring.inference.runner import Runner
from arcring.inference.voting import Candidate, NetworkVote, as_grid, as_text, with_network_votes
from arcring.runtime.device import preserved_process
from arcring.runtime.world import World, join_world
from arcring.task_networks import answer_tasks, answering
from arcring.task_networks.answering import decode, network_votes
from arcring.task_networks.cells import WRITTEN, Analysis, answer_cells, written_sources
from arcring.task_networks.networks import ALL, Demonstrations, Recipe, TaskNetworks, train_networks
from arcring.tasks.submission import as_json
from arcring.tasks.task import Pair, Task, TaskSet
from tests.inference.examples import random_model
from tests.ranks import run_ranks

CPU = torch.device("cpu")


def scattered(seed, colours):
    random = np.random.default_rng(seed)
    shape = 5 + seed % 3, 6
    return (random.choice(colours, shape) * (random.random(shape) < 0.3)).astype(np.uint8)


def task_of(name, rule):
    """Its test input has colours that no demonstration has. Also gives the answer."""
    demos, query = [scattered(seed, [1, 2, 3]) for seed in range(4)], scattered(4, [6, 7])
    pairs = [Pair(each, np.ascontiguousarray(rule(each))) for each in demos]
    return Task(name, pairs, [Pair(query, None)]), rule(query)


def drip(cells):
    cells = cells.copy()
    for row in range(1, len(cells)):
        cells[row] = np.where(cells[row], cells[row], cells[row - 1])
    return cells


RULES = {"drip": drip, "mirror": lambda cells: np.hstack([cells, cells[:, ::-1]])}


def demonstrations():
    task, _ = task_of("drip", drip)
    return Demonstrations.of([Analysis(each) for each, _ in task.demos], [each for _, each in task.demos])


def answers(world, journal=None):
    loaded = random_model(max_side=12)
    loaded = replace(loaded, settings=replace(loaded.settings, inference=InferenceSettings(views=2, task_networks=2)))
    tasks = TaskSet.from_tasks(task_of(name, rule)[0] for name, rule in RULES.items())
    runner = Runner([loaded], tasks, world, None, None, journal, "weights")
    runner.run()
    assert runner.done == runner.total
    return as_json(runner.answers().submission)


def answers_on_ranks():
    with join_world("cpu", 60, 1) as world:
        return answers(world)


def test_networks_learn_rules_that_carry_over_to_new_colours_on_any_ranks_and_only_once(tmp_path, monkeypatch):
    alone = answers(World(CPU), tmp_path)
    for name, rule in RULES.items():
        assert task_of(name, rule)[1].tolist() in alone[name][0].values()
    assert [
        {name: tests[0]["attempt_1"] for name, tests in each.items()} for each in run_ranks(answers_on_ranks, 2)
    ] == [{name: tests[0]["attempt_1"] for name, tests in alone.items()}] * 2
    monkeypatch.setattr(answering, "train_networks", None)
    assert answers(World(CPU), tmp_path) == alone


def test_only_a_causal_network_reads_the_answer():
    recipes = [Recipe((0,), 1.0, False), Recipe((0,), 1.0, True)]
    demos = demonstrations()
    networks = train_networks(demos, recipes, torch.Generator().manual_seed(0), never_cancel)
    task, _ = task_of("drip", drip)
    shape = task.demos[0].input.shape
    blank = answer_cells(Analysis(task.demos[0].input), shape)

    def logits(number, colour):
        cells = blank.with_answer(np.full(blank.colours.shape[:2], colour, np.uint8), written_sources(shape))
        return networks.one_network(
            number, torch.tensor(demos.encoding(cells)[0]).int(), torch.tensor(cells.colours[0])
        )

    assert torch.equal(logits(0, 1), logits(0, 2))
    assert not torch.allclose(logits(1, 1), logits(1, 2))


@torch.no_grad()
def test_decoding_equals_writing_one_cell_at_a_time_with_the_training_forward():
    encoding, shape = demonstrations().encoding, (4, 3)
    networks = TaskNetworks(1, encoding.inputs, encoding.copyable, torch.Generator().manual_seed(0))
    networks.head[0, 0, : encoding.copyable] = 0
    networks.head[
        0, 0, encoding.copyable - len(WRITTEN) : encoding.copyable
    ] = -1.0  # Avoid the earlier cells' colours.
    cells, sources = answer_cells(Analysis(scattered(9, [1, 2])), shape), written_sources(shape)
    answer, expected = np.zeros((8, 12), np.uint8), np.zeros((8, 12, 10), np.float32)
    for cell in range(12):
        seen = cells.with_answer(answer, sources)
        inputs = torch.zeros(1, 8, encoding.inputs + 1).scatter_(
            2, torch.tensor(encoding(seen)[None, :, cell]).long(), 1
        )
        expected[:, cell] = networks(inputs[..., :-1], torch.tensor(seen.colours[None, :, cell]))[0].softmax(1).numpy()
        answer[:, cell] = expected[:, cell].argmax(1)
    assert len(np.unique(answer)) > 3
    np.testing.assert_allclose(
        decode(networks, 0, Recipe(ALL, 1.0, True), encoding, cells, sources), expected, atol=1e-5
    )


def votes_by_task(tasks, count, max_side=30):
    answered = answer_tasks(tasks, count, 7, max_side, never_cancel)
    return {task.id: [[(as_text(grid), *rest) for grid, *rest in test] for test in tests] for task, tests in answered}


def test_worker_processes_give_the_votes_of_one_thread(monkeypatch):
    tasks = [task_of(name, rule)[0] for name, rule in RULES.items()]
    monkeypatch.setattr(answering, "NETWORKS_PER_WORKER", 1)
    with preserved_process():
        torch.set_num_threads(1)
        alone = votes_by_task(tasks, 2)
        torch.set_num_threads(2)
        monkeypatch.setattr(answering, "train_networks", None)
        assert votes_by_task(tasks, 2) == alone
    assert len(alone) == 2 and all(tests[0] for tests in alone.values())


def test_the_networks_show_their_own_progress(caplog):
    caplog.set_level("INFO", "arcring")
    answers(World(CPU))
    assert "solve episode 4/4" in caplog.messages and caplog.messages[-1] == "solve, networks for task 2/2"


def test_a_stop_is_heeded_while_the_networks_train():
    checks = iter(range(5))
    with pytest.raises(StopIteration):
        network_votes(task_of("drip", drip)[0], 1000, 0, 30, lambda: next(checks))


@pytest.mark.parametrize(("max_side", "side"), [(96, 31), (8, 9)])
def test_no_network_answers_beyond_30_or_the_models_largest_side_or_without_demonstrations(max_side, side):
    task, _ = task_of("drip", drip)
    wide = np.zeros((1, side), np.uint8)
    for other in (
        replace(task, demos=[]),
        replace(task, demos=[Pair(wide, wide)]),
        replace(task, tests=[Pair(wide, None)]),
    ):
        assert votes_by_task([other], 1, max_side) == {"drip": [[]]}


def ranked(model, networks, model_weight=InferenceSettings.model_vote_weight):
    candidates = [Candidate(as_grid(grid), votes, None, None) for grid, votes in model]
    joined = with_network_votes(candidates, [NetworkVote(*vote) for vote in networks], model_weight)
    return [(as_text(each.grid), each.votes, each.network_votes) for each in joined]


def test_certain_networks_outvote_the_model_and_uncertain_ones_do_not():
    model = [("1:1", 3), ("1:2", 5)]  # Rescoring has put the first ahead.
    assert ranked(model, []) == [("1:1", 3, 0), ("1:2", 5, 0)]
    assert ranked(model, [("1:3", -0.1, 1.0)]) == [("1:3", 0, 1), ("1:1", 3, 0), ("1:2", 5, 0)]
    assert ranked(model, [("1:3", -50.0, 1.0)]) == [("1:1", 3, 0), ("1:2", 5, 0), ("1:3", 0, 1)]
    assert ranked(model, [("1:3", -1.0, 1.0), ("1:2", -1.1, 1.0)])[0] == ("1:2", 5, 1)
    assert ranked([], [("1:3", 0.0, 0.1), ("2:33", -1.0, 0.9)]) == [("2:33", 0, 1), ("1:3", 0, 1)]


def test_a_heavier_model_keeps_an_attempt_against_divided_networks():
    networks = [("1:3", -0.5, 1.0)] * 9 + [("1:4", -0.5, 1.0)] * 3
    assert [grid for grid, *_ in ranked([("1:1", 72)], networks)] == ["1:3", "1:4", "1:1"]
    assert [grid for grid, *_ in ranked([("1:1", 72)], networks, 0.4)] == ["1:3", "1:1", "1:4"]


def test_a_candidate_has_the_mean_log_probability_of_its_networks():
    votes = [NetworkVote("1:3", -0.5, 1.0), NetworkVote("1:3", -1.5, 1.0)]
    joined = with_network_votes([Candidate(as_grid("1:1"), 1, -2.0, None)], votes, 0.15)
    assert [(each.log_probability, each.network_log_probability) for each in joined] == [(None, -1.0), (-2.0, None)]


def test_a_task_on_which_the_networks_fail_costs_no_other_task_its_votes(monkeypatch, caplog):
    def failing_on_drip(task, *arguments):
        return [][0] if task.id == "drip" else network_votes(task, *arguments)

    monkeypatch.setattr(answering, "network_votes", failing_on_drip)
    tasks = [task_of(name, rule)[0] for name, rule in RULES.items()]
    votes = votes_by_task(tasks, 1)
    assert votes.pop("drip") == [[]] and [len(tests[0]) for tests in votes.values()] == [1]
    assert "failed on drip" in caplog.text
