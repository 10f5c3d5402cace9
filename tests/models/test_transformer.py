import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from arcring.config.request import Request
from arcring.config.settings import EpisodeSettings, ModelSettings, Settings, SpeedSettings, TrainingSettings
from arcring.data.batches import Attention, local_batch
from arcring.data.episodes import Episode
from arcring.data.sampler import Sampler
from arcring.models.family import family_of
from arcring.models.grid.layers import frequencies, look_up, rotate, rotations, sum_by_lookup, sum_by_product
from arcring.models.grid.tokenizer import SIZE_TOKENS, Column
from arcring.models.grid.transformer import Transformer
from arcring.tasks.corpus import Corpus
from tests.puzzles import random_tasks

SMALL = ModelSettings(
    2,
    2,
    16,
    2,
    8,
    24,
    neighbours=True,
    copy_head=True,
    task_embedding=True,
    task_modulation=True,
    task_gates=True,
    upright_share=0.5,
    view_embedding=True,
)
EPISODES = Sampler(Corpus([(random_tasks(4), 1)], 30), SMALL, EpisodeSettings(), 0, {}).episodes(0, 4)


def build(settings=SMALL, dropout=0.0, recompute="none"):
    training, speed = TrainingSettings(dropout=dropout), SpeedSettings(recompute=recompute)
    return family_of(Settings(model=settings, training=training, speed=speed)).build(2)


def logits(model, episodes):
    batch = local_batch(episodes, model.tokenizer, torch.device("cpu"))
    result = model(batch.encoder, batch.decoder, batch.attention())
    return [result[batch.owners == place] for place in range(len(episodes))]


def test_an_episode_does_not_see_its_neighbours_in_the_batch():
    model = build()
    torch.testing.assert_close(logits(model, EPISODES), [logits(model, [each])[0] for each in EPISODES])


def test_the_model_reads_its_context_and_task():
    model, episode = build(), EPISODES[0]
    (plain,) = logits(model, [episode])
    swapped = [
        pair._replace(output=other.output) for pair, other in zip(episode.context, episode.context[::-1], strict=True)
    ]
    for change in ({"context": swapped}, {"task_row": 1}, {"upright": not episode.upright}):
        assert not torch.allclose(logits(model, [episode._replace(**change)])[0], plain, atol=1e-6)


def test_the_copy_head_scores_the_colour_that_a_feature_names():
    model, episode = build(), EPISODES[0]._replace(answer=EPISODES[0].query)
    (before,) = logits(model, [episode])
    own_place, direction = model.tokenizer.symbols + 4, torch.linspace(-1, 1, SMALL.width)
    model.head.weight.data[own_place] += direction
    changed = (logits(model, [episode])[0] != before)[-SIZE_TOKENS - episode.query.size :]
    assert not changed[:SIZE_TOKENS].any()
    assert changed.nonzero()[:, 1].tolist() == episode.view.apply(episode.query).ravel().tolist()


def test_with_copy_init_a_new_model_names_the_colour_that_it_looks_at():
    model = build(ModelSettings(1, 2, 32, 2, 16, 32, query_in="encoder", copy_init=True))
    for colour in range(10):
        episode = Episode([], [], np.full((3, 3), colour, np.uint8), np.zeros((1, 1), np.uint8))
        assert logits(model, [episode])[0][-1].argmax() == colour


def test_a_task_whose_gates_are_closed_ignores_its_features():
    model = build()
    tokens = local_batch(EPISODES, model.tokenizer, torch.device("cpu")).decoder
    other = torch.cat([tokens[:, : Column.FROM_TOP], tokens[:, Column.FROM_TOP :].flip(0)], dim=1)
    assert not torch.equal(model.embed(tokens)[0], model.embed(other)[0])
    model.task_gates.data[0] = 0
    assert torch.equal(model.embed(tokens)[0], model.embed(other)[0])


@pytest.mark.parametrize("gated", [False, True])
def test_both_ways_to_embed_agree_with_their_gradients(gated):
    torch.manual_seed(0)
    table, rows = torch.randn(21, 4, requires_grad=True), torch.rand(6, 21).argsort()[:, :5].int()
    gates = torch.randn(6, 5, requires_grad=True) if gated else None
    sums = [way(table, rows, gates) for way in (sum_by_lookup, sum_by_product)]
    torch.testing.assert_close(*sums)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), [table, gates][: 1 + gated]) for each in sums)
    )


def test_the_gradient_of_a_row_that_many_tokens_share_is_summed_in_float32():
    table = torch.zeros(1, 2, dtype=torch.bfloat16, requires_grad=True)
    look_up(torch.zeros(1000, dtype=torch.int32), table).sum().backward()
    assert table.grad.tolist() == [[1000, 1000]]


@pytest.mark.parametrize("head_dim", [8, 24, 32, 64])
def test_rotary_scores_depend_on_the_distance_along_each_axis_alone(head_dim):
    torch.manual_seed(0)
    q, k = torch.randn(2, 1, 1, head_dim)

    def score(here, there):
        turn = [rotations(torch.tensor([place]), frequencies(head_dim)) for place in (here, there)]
        return (rotate(q, turn[0]) * rotate(k, turn[1])).sum().item()

    assert score([1, 2, 0], [4, 3, 0]) == pytest.approx(score([11, 22, 5], [14, 23, 5]), abs=1e-4)
    assert len({round(score([0, 0, 0], there), 3) for there in ([0, 0, 0], [1, 0, 0], [0, 1, 0])}) == 3


@pytest.mark.parametrize("recompute", ["feed-forward", "block"])
def test_recomputing_keeps_the_dropout_masks_and_saves_less(recompute):
    def run(model):
        saved = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            loss = torch.cat(logits(model, EPISODES)).square().sum()
        return torch.autograd.grad(loss, list(model.parameters())), sum(saved)

    (expected, all_saved), (gradients, saved) = run(build(dropout=0.3)), run(build(dropout=0.3, recompute=recompute))
    torch.testing.assert_close(gradients, expected)
    assert saved < all_saved and not torch.allclose(expected[-1], run(build())[0][-1])


def test_the_count_of_matrix_products_equals_torchs():
    model = build()
    batch = local_batch(EPISODES, model.tokenizer, torch.device("cpu"))

    def no_products(q, k, v):
        return q + k.sum() + v.sum()

    with FlopCounterMode(display=False) as counter:
        model(batch.encoder, batch.decoder, Attention(*[no_products] * 3)).sum().backward()
    lengths = [model.tokenizer.lengths(each) for each in EPISODES]
    pairs = sum(2 * (e * e + d * (d + 1) // 2 + d * e) for e, d in lengths)
    assert family_of(Settings(model=SMALL)).flops(lengths) == counter.get_total_flops() + 12 * 16 * pairs


def test_the_tiny_preset_has_under_50_000_parameters():
    settings = Request.parse(["--config", "tiny"]).fresh()
    assert sum(each.numel() for each in Transformer(settings.model).parameters()) < 50_000
    assert settings.training.dropout == 0
