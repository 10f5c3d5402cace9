import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arcring.config.settings import EpisodeSettings, ModelSettings
from arcring.data.augmentation import View, draw_colours, free_colours
from arcring.data.batches import NO_TARGET
from arcring.data.episodes import Episode, query_episodes
from arcring.models.grid.features import ABSENT, OUTSIDE
from arcring.models.grid.tokenizer import COLUMN, ROW, Column, OneShotTokenizer, Tokenizer, size_symbol
from arcring.tasks.draws import Draws
from arcring.tasks.task import Pair
from tests.puzzles import random_grid, random_tasks


def grid(*rows):
    return np.array(rows, np.uint8)


@given(st.integers(0, 7), st.integers(0, 999))
def test_undo_inverts_every_view(dihedral, seed):
    view, original = View(dihedral, draw_colours(range(1, 10), Draws(seed))), random_grid(np.random.default_rng(seed))
    assert np.array_equal(view.undo(view.apply(original)), original)


def test_the_eight_dihedral_transforms_differ():
    assert len({str(View(dihedral).apply(grid([1, 2, 3], [4, 5, 6]))) for dihedral in range(8)}) == 8


def test_with_a_task_embedding_the_colours_of_the_rule_stay():
    demos = [Pair(grid([5, 1]), grid([1, 8])), Pair(grid([5, 2]), grid([2, 8]))]
    assert free_colours(demos, task_embedding=True) == (1, 2, 3, 4, 6, 7, 9)
    assert free_colours(demos, task_embedding=False) == tuple(range(1, 10))


def test_a_decoder_position_holds_the_token_before_and_the_coordinates_of_its_target():
    tokenizer = Tokenizer(ModelSettings())
    tokens = tokenizer.packed([Episode([], [], grid([7]), grid([1, 2, 3], [4, 5, 6]))])
    plain = tokens.decoder - tokenizer.offsets
    assert tokens.targets.tolist() == [NO_TARGET, size_symbol(2), size_symbol(3), 1, 2, 3, 4, 5, 6]
    assert plain[2:, Column.SYMBOL].tolist() == tokens.targets[1:-1].tolist()
    assert plain[3:, [ROW, COLUMN]].tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2]]


def test_neighbours_are_the_inputs_around_a_cell_and_the_outputs_before_it():
    tokenizer = Tokenizer(ModelSettings(neighbours=True, query_in="encoder"))
    tokens = tokenizer.packed([Episode([], [], grid([1, 2], [3, 4]), grid([5, 6], [7, 8]))])
    window = [OUTSIDE, 1, 2, OUTSIDE, 3, 4, OUTSIDE, OUTSIDE, OUTSIDE]
    assert (tokens.encoder - tokenizer.offsets)[2, Column.GRID_FEATURES :].tolist() == window + [ABSENT] * 4
    assert (tokens.decoder - tokenizer.offsets)[4, Column.GRID_FEATURES :].tolist() == [*window, OUTSIDE, 5, 6, OUTSIDE]


def test_reflections_hold_the_tiled_and_the_stretched_input():
    tokenizer, query = Tokenizer(ModelSettings(reflections=True, query_in="encoder")), grid([1, 2, 3], [4, 5, 6])
    tokens = tokenizer.packed([Episode([], [], query, np.zeros((6, 6), np.uint8))])
    *tiled, stretched, down, across = (tokens.decoder - tokenizer.offsets)[2:, Column.GRID_FEATURES :].T.reshape(
        -1, 6, 6
    )
    assert np.array_equal(tiled[:8], [np.tile(View(dihedral).apply(query), (3, 3))[:6, :6] for dihedral in range(8)])
    assert np.array_equal(stretched, query.repeat(3, 0).repeat(2, 1))
    assert (down[:, 0].tolist(), across[0].tolist()) == ([0, 0, 1, 1, 2, 2], [0, 0, 0, 1, 1, 1])
    corner = tokenizer.packed([Episode([], [], query, np.zeros((1, 1), np.uint8))]).decoder - tokenizer.offsets
    assert corner[2, Column.GRID_FEATURES + 8 : Column.GRID_FEATURES + 11].tolist() == [3, 4, 6]


def test_a_size_token_names_likely_sizes_and_a_cell_names_colours():
    tokenizer = Tokenizer(ModelSettings(max_side=8, objects=True, copy_head=True, query_in="encoder"))
    tokens = tokenizer.packed([Episode([], [], grid([0, 0, 0, 0, 0], [0, 6, 0, 0, 0]), grid([1]))])
    named = [set(row) - {tokenizer.symbols} for row in tokenizer.named_symbols[tokens.decoder[:, tokenizer.copyable]]]
    assert named == [set(map(size_symbol, [1, 2, 4, 5, 6])), set(map(size_symbol, [1, 2, 3, 5])), {0, 6}]


@pytest.mark.parametrize("query_in", ["encoder", "decoder"])
@given(seed=st.integers(0, 999))
def test_no_token_depends_on_its_own_target_or_a_later_one(query_in, seed):
    rng = np.random.default_rng(seed)
    tokenizer = Tokenizer(ModelSettings(max_side=4, neighbours=True, reflections=True, objects=True, query_in=query_in))
    episode = Episode([Pair(random_grid(rng), random_grid(rng))], [3], random_grid(rng), random_grid(rng))
    changed = episode.answer.copy()
    changed.flat[rng.integers(changed.size)] = rng.integers(10)
    first = tokenizer.packed([episode])
    assert (len(first.encoder), len(first.decoder)) == tokenizer.lengths(episode)
    assert first.decoder.max() < tokenizer.table_rows
    for answer in (changed, random_grid(rng)):
        second = tokenizer.packed([episode._replace(answer=answer)])
        same = next((n for n, (a, b) in enumerate(zip(first.targets, second.targets, strict=False)) if a != b), 999)
        assert np.array_equal(first.encoder, second.encoder)
        assert np.array_equal(first.decoder[: same + 1], second.decoder[: same + 1])


def test_views_of_a_test_input_start_plain_and_never_repeat():
    (task,) = random_tasks(1)
    arguments = (task, task.tests[0].input, 32, 0, ModelSettings())
    views = [episode.view for episode in query_episodes(*arguments, EpisodeSettings())]
    assert views[0] == View() and len(set(views)) == 32
    plain = EpisodeSettings(context_pairs=0, symmetries="mirror", recolour_rate=0)
    assert [episode.view for episode in query_episodes(*arguments, plain)] == [View(0), View(1)]


@pytest.mark.parametrize("query_in", ["decoder", "encoder"])
def test_one_shot_tokens_hold_nothing_of_the_answer_and_its_size_tokens_not_its_size(query_in):
    features = {"neighbours": True, "reflections": True, "objects": True}
    tokenizer = OneShotTokenizer(ModelSettings(max_side=4, query_in=query_in, **features))
    episodes = [Episode([], [], grid([1, 2], [3, 0]), grid(*rows)) for rows in ([[5, 6, 7]], [[9, 8, 0]], [[4], [4]])]
    first, recoloured, reshaped = (tokenizer.packed([episode]) for episode in episodes)
    sizes, cells = tokenizer.decoder_sequences(episodes[0])
    assert np.array_equal(first.decoder, recoloured.decoder) and len(first.decoder) == sizes + cells
    assert np.array_equal(first.decoder[:sizes], reshaped.decoder[:sizes])
    assert first.targets[first.targets != NO_TARGET].tolist() == [size_symbol(1), size_symbol(3), 5, 6, 7]
    assert first.decoder[-3:, Column.SYMBOL].tolist() == [1, 2, 1]
