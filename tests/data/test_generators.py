"""Episodes from a generator function, and the names of sources."""

import itertools
from collections import Counter

import numpy as np
import pytest

from arcring.config.request import Request
from arcring.data.episodes import NULL_TASK_ROW
from arcring.data.sampler import Sampler
from arcring.errors import UserError
from arcring.tasks.overlap import TrainedOn
from arcring.tasks.sources import parse_tasks
from arcring.tasks.splits import Splits, with_absolute_sources
from tests.own_code import mirror_task

NAME = "tests.own_code:mirror_task"
SECRET = np.array([[1, 2, 0], [3, 3, 4]])


def task_of(*grids):
    return {"train": [{"input": grid, "output": grid} for grid in grids]}


def scored(grid):
    return {"scored": task_of([[5]]) | {"test": [{"input": grid, "output": grid}]}}


def sampler(train_data, **values):
    settings = Request.from_values({"train_data": train_data, "eval_data": []} | values, "fit").fresh()
    corpus = Splits.load(with_absolute_sources(settings.data)).corpus(settings.model.max_side)
    return Sampler(corpus, settings.model, settings.episodes, settings.training.seed, {})


def queries(episodes):
    return [episode.query.tobytes() for episode in episodes]


def test_an_episode_is_a_function_of_the_seed_and_its_number(tmp_path):
    (tmp_path / "mine.toml").write_text(f'train_data = "{NAME}"\neval_data = []')
    from_file = Request.parse(["--config", str(tmp_path / "mine.toml")]).fresh().data.train_data
    episodes = sampler(mirror_task).episodes(990, 1010)
    assert len(set(queries(episodes))) == 20
    assert {(episode.task_row, episode.source, len(episode.context)) for episode in episodes} == {
        (NULL_TASK_ROW, "", 2)
    }
    assert queries(map(sampler(from_file).episode, range(1009, 989, -1))) == queries(episodes)[::-1]
    assert not set(queries(sampler(NAME, seed=1).episodes(990, 1010))) & set(queries(episodes))


def test_sources_get_their_names_and_shares():
    stored = {str(number): task_of([[number % 10]]) for number in range(249)}
    sources = [f"{NAME}@weight=0.5", stored, {"one": task_of([[1]])}]
    mixed = sampler(sources, eval_data=scored(SECRET), train_on_eval_demos=True, eval_demo_weight=250)
    counts = Counter(episode.source for episode in mixed.episodes(0, len(mixed.corpus)))
    shares = {NAME: 500, "<tasks in memory> (1)": 249, "<tasks in memory> (2)": 1, "eval demonstrations": 250}
    assert counts == pytest.approx({name: share * 1.251 for name, share in shares.items()}, abs=1)
    weights = sampler([lambda rng: task_of(SECRET), {"one": task_of([[1]])}]).corpus.weights(small_task_bias=1)
    assert weights[[0, 1, -1]] == pytest.approx([1 / 2, 1 / 12, 1 / 12])


def test_copies_of_tests_and_large_grids_are_left_out():
    def careless(rng):
        copy = np.rot90(np.r_[0, 1 + rng.permutation(9)][SECRET], rng.integers(4))
        return task_of(copy, np.ones((5, 1), int), *[[[7]]] * rng.integers(2))

    careful = sampler(careless, eval_data=scored(SECRET), max_side=4)
    assert {(episode.query.shape, len(episode.context)) for episode in careful.episodes(0, 40)} == {((1, 1), 0)}
    assert max(max(episode.query.shape) for episode in sampler(f"{NAME}@max_side=3").episodes(0, 20)) == 3

    own, other = (parse_tasks(scored(grid), "tasks") for grid in (SECRET, [[1, 1]]))
    known, unguarded = careful.corpus.trained_on(), sampler(mirror_task).corpus.trained_on()
    assert (known | TrainedOn()).can_tell(own) and not known.can_tell(other) and not (known | unguarded).can_tell(own)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"train_data": lambda rng: None}, r"the task that .*<lambda> returned for numpy.random.default_rng\(\d+\)"),
        ({"train_data": lambda rng: task_of([[10]])}, r"train\[0\].input"),
        ({"train_data": lambda rng: task_of(SECRET), "max_side": 2}, "1,000 tasks in a row with no pair"),
        ({"train_data": lambda rng, calls=itertools.count(): task_of([[next(calls) % 7]])}, "two different tasks"),  # noqa: B008
        ({"train_data": "tests.own_code:absent"}, "cannot import tests.own_code:absent"),
        ({"train_data": "arc3:train"}, "Did you mean"),
        ({"train_data": NAME, "eval_data": mirror_task}, "eval_data needs fixed tasks"),
        ({"train_data": [task_of(SECRET)]}, "Give it an id"),
    ],
)
def test_mistakes_are_explained_before_training(values, message):
    with pytest.raises(UserError, match=message):
        sampler(**values)
