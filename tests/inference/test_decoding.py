import numpy as np
import pytest
import torch

from arcring.config.settings import EpisodeSettings
from arcring.data.batches import Attention
from arcring.data.episodes import query_episodes
from arcring.inference.cache import Cache, Store
from arcring.inference.decoding import DecodeState, generate
from arcring.inference.graphs import Repeater
from arcring.inference.reference import _attend, generate_uncached
from arcring.inference.rescoring import log_probabilities
from arcring.inference.voting import as_text
from tests.inference.examples import random_model, random_tasks

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def episodes_of(model, context_pairs="all"):
    settings = EpisodeSettings(context_pairs=context_pairs)
    return [
        episode
        for row, task in enumerate(random_tasks(4))
        for episode in query_episodes(task, task.tests[0].input, 16, row % 3, model.settings, settings)[row::5]
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("context_pairs", [0, "all"])
@pytest.mark.parametrize("query_in", ["decoder", "encoder"])
@pytest.mark.parametrize(
    "options",
    [
        {"encoder_layers": 0},
        dict.fromkeys(["neighbours", "reflections", "objects", "copy_head", "task_embedding", "task_gates"], True),
        dict.fromkeys(["neighbours", "reflections", "task_embedding", "task_modulation", "view_embedding"], True),
    ],
)
def test_cached_generation_equals_uncached(options, query_in, context_pairs, device):
    model = random_model(query_in=query_in, **options).to(device)
    episodes = episodes_of(model, context_pairs)
    expected = [generate_uncached(model, episode) for episode in episodes]
    assert len({answer.grid.shape for answer in expected}) > 1
    for tokens, static in [(10_000, False), (10_000, True), (150, False)]:
        answers = generate(model, episodes, tokens, repeater=Repeater(torch.device(device), static))
        for answer, reference in zip(answers, expected, strict=True):
            assert as_text(answer.grid) == as_text(reference.grid)
            assert as_text(answer.runner_up) == as_text(reference.runner_up)
            assert answer.log_probability == pytest.approx(reference.log_probability, abs=1e-3)
            assert (answer.grid != answer.runner_up).sum() == 1


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_mostly_agrees_with_float32(device):
    exact, rounded = (random_model(dtype, neighbours=True).to(device) for dtype in (torch.float32, torch.bfloat16))
    answers = [generate(model, episodes_of(model), 10_000) for model in (exact, rounded)]
    same = [as_text(one.grid) == as_text(other.grid) for one, other in zip(*answers, strict=True)]
    assert sum(same) > len(same) / 2


@pytest.mark.parametrize("neighbours", [False, True])
def test_tokens_built_on_the_device_equal_the_tokenizers(neighbours):
    model = random_model(neighbours=neighbours, view_embedding=True)
    shapes = [(5, 5), (4, 5), (5, 3), (2, 4), (5, 1), (1, 4), (1, 1)]
    episodes = episodes_of(model)[-len(shapes) :]
    answers = [np.random.default_rng(0).integers(0, 10, shape, dtype=np.uint8) for shape in shapes]
    expected = [
        model.tokenizer(episode._replace(answer=episode.view.undo(answer))).decoder[-answer.size :]
        for episode, answer in zip(episodes, answers, strict=True)
    ]
    sheet = DecodeState(model, episodes, shapes)
    for cell in range(25):
        rows = sum(answer.size > cell for answer in answers)
        assert sheet.tokens(rows).tolist() == [stream[cell].tolist() for stream in expected[:rows]]
        sheet.symbols[:rows, 2 + cell] = torch.tensor([int(answer.flat[cell]) for answer in answers[:rows]])
        sheet.cell += 1


@pytest.mark.parametrize("query_in", ["decoder", "encoder"])
def test_rescoring_together_equals_each_grid_alone(query_in):

    model = random_model(query_in=query_in, neighbours=True)
    episodes = episodes_of(model)[::2]
    grids = [[episode.query, episode.query.T, episode.query[:1]][: 1 + n % 3] for n, episode in enumerate(episodes)]
    attention = Attention(_attend, lambda q, k, v: _attend(q, k, v, causal=True), _attend)
    for episode, answers, scores in zip(episodes, grids, log_probabilities(model, episodes, grids), strict=True):
        for answer, score in zip(answers, scores, strict=True):
            encoder, decoder, targets = map(torch.from_numpy, model.tokenizer(episode._replace(answer=answer)))
            loss = torch.nn.functional.cross_entropy(
                model(encoder, decoder, attention), targets.long(), reduction="sum"
            )
            assert score == pytest.approx(-loss.item(), rel=1e-4)


def test_a_step_never_reads_a_value_back_from_the_device():
    """A CUDA graph could not capture that. Meta tensors have no values, so any such read raises."""
    model = random_model(torch.bfloat16, neighbours=True, task_embedding=True)
    episodes = episodes_of(model)[:2]
    model.to("meta")
    sheet = DecodeState(model, episodes, [(2, 3), (1, 2)])
    cache = Cache(model, Store.empty(model, 2, 20), [20, 3], Store.empty(model, 2, 12), prompt=4)
    sheet.step(cache, rows=2, window=6)
    assert sheet.symbols.is_meta
