import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from arcring.data.batches import NO_TARGET, local_batch
from arcring.data.episodes import query_episodes
from arcring.errors import UserError
from arcring.inference.voting import as_text
from arcring.models.buckets import Buckets
from arcring.models.grid.layers import Projection, Residual
from arcring.models.grid.tokenizer import Tokenizer
from arcring.models.grid.transformer import Transformer
from tests import own_code
from tests.inference.examples import random_model, random_tasks

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda:0", marks=needs_gpu)]
FEATURES = dict.fromkeys(["neighbours", "reflections", "objects", "copy_head", "task_embedding", "task_gates"], True)


def episodes_of(loaded):
    settings = loaded.settings
    return [
        episode
        for row, task in enumerate(random_tasks(4))
        for episode in query_episodes(task, task.tests[0].input, 16, row % 3, settings.model, settings.episodes)[row::5]
    ]


def buckets_of(loaded, episodes, tokens):
    lengths = [loaded.family.tokenizer.lengths(episode._replace(answer=episode.query)) for episode in episodes]
    side = loaded.settings.model.max_side
    return Buckets.for_lengths(tokens, lengths, 2 + 2 * side**2)


def generate(loaded, episodes, buckets=None):
    decoder = loaded.family.decoder(loaded.model, buckets or Buckets(10_000))
    return [answer for batch in decoder.generate([episodes[:3], episodes[3:4], episodes[4:]]) for answer in batch]


@torch.no_grad()
def teacher_forced(loaded, episode, answer):
    """The logits of an answer's tokens, and those tokens, as in training."""
    batch = local_batch([episode._replace(answer=answer)], loaded.family.tokenizer, loaded.device)
    logits = loaded.family.logits(loaded.model, batch.encoder, batch.decoder, batch.attention())[-1]
    return logits[batch.targets != NO_TARGET], batch.targets[batch.targets != NO_TARGET]


def assert_greedy(loaded, episodes, answers):
    for episode, answer in zip(episodes, answers, strict=True):
        logits, targets = teacher_forced(loaded, episode, answer.grid)
        logits[:2, :10] = logits[2:, 10:] = -torch.inf
        scores = logits.log_softmax(1).topk(2).values
        assert logits.argmax(1).tolist() == targets.tolist()
        assert answer.log_probability == pytest.approx(scores[:, 0].sum().item(), abs=1e-3)
        assert answer.margin == pytest.approx((scores[2:, 0] - scores[2:, 1]).min().item(), abs=1e-3)
        assert (answer.grid != answer.runner_up).sum() == 1


def texts(answers):
    return [(as_text(answer.grid), as_text(answer.runner_up)) for answer in answers]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("context_pairs", [0, "all"])
@pytest.mark.parametrize("query_in", ["decoder", "encoder"])
@pytest.mark.parametrize(
    "options",
    [
        {"encoder_layers": 0},
        FEATURES,
        dict.fromkeys(["neighbours", "reflections", "task_embedding", "task_modulation", "view_embedding"], True),
    ],
)
def test_generation_is_greedy_in_any_batches_and_buckets(options, query_in, context_pairs, device):
    loaded = random_model(device, query_in=query_in, context_pairs=context_pairs, **options)
    episodes = episodes_of(loaded)
    expected = generate(loaded, episodes)
    assert_greedy(loaded, episodes, expected)
    assert len({answer.grid.shape for answer in expected}) > 1
    # With 60 tokens, only some groups have a bucket.
    for buckets in (Buckets(10_000), Buckets(150), *(buckets_of(loaded, episodes, size) for size in (2000, 400, 60))):
        answers = generate(loaded, episodes, buckets)
        assert texts(answers) == texts(expected)
        scores = [answer.log_probability for answer in expected]
        assert [answer.log_probability for answer in answers] == pytest.approx(scores, abs=1e-3)


def test_long_answers_move_from_bucket_to_bucket(monkeypatch):
    loaded, used = random_model(max_side=9, query_in="encoder", context_pairs=0, **FEATURES), []
    episodes = [
        episode
        for task in random_tasks(8, side=9)
        for episode in query_episodes(task, task.tests[0].input, 4, 1, loaded.settings.model, loaded.settings.episodes)
    ]
    decoder = loaded.family.decoder(loaded.model, buckets_of(loaded, episodes, 2000))
    repeat = decoder.graphs.repeat
    monkeypatch.setattr(decoder.graphs, "repeat", lambda key, *rest: used.append(key) or repeat(key, *rest))
    first, second = decoder.generate([episodes, episodes[::-1]])
    assert len(used) > len(set(used)) > 2
    assert_greedy(loaded, episodes * 2, first + second[::-1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_class", [own_code.Everything, own_code.ForwardOnly, own_code.Looped])
@pytest.mark.parametrize("query_in", ["decoder", "encoder"])
def test_a_users_model_answers_greedily(model_class, query_in, device):
    loaded = random_model(device, model_class=model_class, query_in=query_in, neighbours=True, task_embedding=True)
    for buckets in (Buckets(10_000), Buckets(150), buckets_of(loaded, episodes_of(loaded), 400)):
        assert_greedy(loaded, episodes_of(loaded), generate(loaded, episodes_of(loaded), buckets))


@pytest.mark.parametrize("model_class", [own_code.ForwardOnly, own_code.Looped])
def test_each_token_is_read_once_and_a_one_shot_model_is_called_twice(model_class):
    loaded, calls = random_model(model_class=model_class, query_in="encoder", max_side=10), []
    loaded.model.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[1])))
    [[answer]] = loaded.family.decoder(loaded.model, Buckets(10_000)).generate([episodes_of(loaded)[1:2]])
    assert answer.grid.size > 1 and sum(calls) == 2 + answer.grid.size
    assert len(calls) == (2 if model_class is own_code.Looped else sum(calls))


def test_a_model_whose_calls_to_attention_change_is_refused():
    class Halts(own_code.ForwardOnly):
        def mix(self, q, attention):
            return attention.decoder(q, q, q) if len(q) > 3 else q

    loaded = random_model(model_class=Halts)
    with pytest.raises(UserError, match="number of calls to attention"):
        generate(loaded, episodes_of(loaded))


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_mostly_agrees_with_float32(device):
    exact, rounded = (random_model(device, precision=each, neighbours=True) for each in ("float32", "bfloat16"))
    episodes = episodes_of(exact)
    for buckets in (Buckets(10_000), buckets_of(exact, episodes, 2000)):
        answers = zip(generate(exact, episodes), generate(rounded, episodes, buckets), strict=True)
        assert np.mean([as_text(one.grid) == as_text(other.grid) for one, other in answers]) > 0.5


@pytest.mark.parametrize(
    "options", [{}, {"query_in": "encoder"}, {"model_class": own_code.ForwardOnly}, {"model_class": own_code.Looped}]
)
def test_rescoring_together_equals_each_grid_alone(options):
    loaded = random_model(neighbours=True, **options)
    queries = [
        (episode, [episode.query, episode.query.T, episode.query[:1]][: number % 4])
        for number, episode in enumerate(episodes_of(loaded))
    ]
    nothing, together = loaded.family.decoder(loaded.model, Buckets(10_000)).log_probabilities([queries[:1], queries])
    assert nothing == [[]]
    for (episode, grids), scores in zip(queries, together, strict=True):
        losses = [
            nn.functional.cross_entropy(*teacher_forced(loaded, episode, grid), reduction="sum") for grid in grids
        ]
        assert scores == pytest.approx([-loss.item() for loss in losses], rel=1e-4)


class Reads(TorchFunctionMode):
    """Records every call that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in {"cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__"}:
            self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def test_the_host_reads_only_sizes_and_finished_answers_and_tokenises_in_other_threads(monkeypatch):
    loaded, threads, packed = random_model(**FEATURES), [], Tokenizer.packed
    monkeypatch.setattr(Tokenizer, "packed", lambda *args: threads.append(threading.current_thread()) or packed(*args))
    episodes, _ = episodes_of(loaded), loaded.model
    buckets = buckets_of(loaded, episodes, 10_000)
    with Reads() as reads:
        generate(loaded, episodes, buckets)
    # The sizes of all three batches are chosen before the first is decoded.
    assert reads.names == ["tolist", "tolist"] * 3 + ["cpu"] * 3
    assert len(threads) == 2 * 3 and threading.current_thread() not in threads


@pytest.mark.parametrize("model_class", [None, own_code.ForwardOnly])
def test_a_cancel_check_comes_after_every_step(model_class):
    loaded, checks = random_model(model_class=model_class), []
    decoder = loaded.family.decoder(loaded.model, Buckets(10_000))
    [answers] = decoder.generate([episodes_of(loaded)], lambda: checks.append(threading.current_thread()))
    assert len(checks) >= max(answer.grid.size for answer in answers) and set(checks) == {threading.current_thread()}


@needs_gpu
def test_dropout_works_after_a_failed_capture(monkeypatch):
    monkeypatch.setattr("arcring.models.buckets.StepGraphs.capture_failed", False)
    loaded, ones = random_model("cuda:0", model_class=own_code.Everything), torch.ones(99, device="cuda:0")
    episodes = episodes_of(loaded)
    decoder = loaded.family.decoder(loaded.model, buckets_of(loaded, episodes, 2000))
    torch.cuda.manual_seed(0)
    expected = nn.functional.dropout(ones)
    torch.cuda.manual_seed(0)
    assert_greedy(loaded, episodes, next(decoder.generate([episodes])))  # Its experts make the host wait.
    assert decoder.graphs.capture_failed and torch.equal(nn.functional.dropout(ones), expected)


@pytest.mark.parametrize(("name", "parts"), [("qkv", 3), ("cross_kv", 2)])
def test_the_cache_takes_the_heads_of_each_call(name, parts):
    class Replaced(Transformer):
        def __init__(self, settings, *rest):
            super().__init__(settings, *rest)
            setattr(self.decoder[0], name, Projection(replace(settings, heads=1), parts, parts - 1))
            if name == "qkv":  # Otherwise two heads of queries share one of keys.
                self.decoder[0].attention_out = Residual(settings.head_dim, settings.width, 0.0)

    loaded = random_model(model_class=Replaced, max_side=4, neighbours=True, task_embedding=True)
    episodes = episodes_of(loaded)[:5]
    assert_greedy(loaded, episodes, generate(loaded, episodes))
