import threading
from dataclasses import replace
from itertools import pairwise, product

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
from arcring.models.grid.transformer import Transformer
from arcring.models.search import MOST_GUESSES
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
    return Buckets.for_lengths(tokens, lengths, 2 + 2 * side**2 + MOST_GUESSES + 2)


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


def replaying(keys):
    """As CUDA graphs do: a key's first step serves all later ones, on inputs that must have the same shapes."""
    first = {}

    def run(key, step, inputs):
        keys.append(key)
        step, shapes = first.setdefault(key, (step, [each.shape for each in inputs]))
        assert [each.shape for each in inputs] == shapes
        return step(*inputs)

    return run


def test_long_answers_move_from_bucket_to_bucket(monkeypatch):
    loaded, used = random_model(max_side=9, query_in="encoder", context_pairs=0, **FEATURES), []
    episodes = [
        episode
        for task in random_tasks(8, side=9)
        for episode in query_episodes(task, task.tests[0].input, 4, 1, loaded.settings.model, loaded.settings.episodes)
    ]
    decoder = loaded.family.decoder(loaded.model, buckets_of(loaded, episodes, 2000))
    monkeypatch.setattr(decoder.graphs, "run", replaying(used))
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
def test_a_right_hint_is_checked_in_one_call_and_a_one_shot_model_is_called_twice(model_class):
    loaded, calls = random_model(model_class=model_class, query_in="encoder"), []
    decoder, [episode] = loaded.family.decoder(loaded.model, Buckets(10_000)), episodes_of(loaded)[1:2]
    [[answer]] = decoder.generate([[episode]])
    loaded.model.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[1])))
    [[again]] = decoder.generate([[episode._replace(hints=[answer.grid])]])
    assert texts([again]) == texts([answer]) and answer.grid.size > 1
    assert len(calls) == 2 and sum(calls) == 2 + answer.grid.size


@pytest.mark.parametrize("options", [{"query_in": "encoder", **FEATURES}, {"model_class": own_code.ForwardOnly}])
def test_the_search_finds_what_trying_every_token_finds_with_guesses_and_without(options):
    loaded, found = random_model(max_side=2, search_threshold=0.003, **options), 0
    task, settings = random_tasks(4, side=2)[3], loaded.settings
    episodes = query_episodes(task, task.tests[0].input, 5, 1, settings.model, settings.episodes)

    def over_the_threshold(episode, shape, cells=()):
        """Teacher-forced, with zeros in the cells that are still to come."""
        size = shape[0] * shape[1]
        grid = episode.view.undo(np.array([*cells, *[0] * (size - len(cells))], np.uint8).reshape(shape))
        logits, targets = teacher_forced(loaded, episode, grid)
        logits[:2, :10] = logits[2:, 10:] = -torch.inf
        scores, known = logits.log_softmax(1), 2 + len(cells)
        score = scores.gather(1, targets[:, None])[:known].sum().item()
        if len(cells) == size:
            return {as_text(grid): score}
        likely = [colour for colour in range(10) if score + scores[known, colour] > np.log(0.003)]
        return {k: v for n in likely for k, v in over_the_threshold(episode, shape, (*cells, n)).items()}

    expected = [
        {k: v for shape in product((1, 2), repeat=2) for k, v in over_the_threshold(each, shape).items()}
        for each in episodes
    ]
    for buckets, guesses in [(Buckets(10_000), True), (Buckets(40), False), (buckets_of(loaded, episodes, 400), True)]:
        decoder = loaded.family.decoder(loaded.model, buckets)
        decoder.guesses_ahead, decoder.graphs.run = guesses, replaying([])
        [answers] = decoder.generate([episodes])
        assert_greedy(loaded, episodes, answers)
        for answer, grids in zip(answers, expected, strict=True):
            others = {as_text(grid): score for grid, score in answer.others}
            assert len(others) == len(answer.others)
            assert others == pytest.approx({k: v for k, v in grids.items() if k != as_text(answer.grid)}, abs=1e-3)
            found += len(others)
    assert found > 50


def test_a_threshold_that_is_too_low_and_a_search_with_a_one_shot_model_are_refused():
    for options, words in [({}, "from 0.0001 to 1"), ({"model_class": own_code.Looped}, "cannot search")]:
        with pytest.raises(UserError, match=words):
            random_model(search_threshold=0.2 if options else 1e-9, **options)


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


def test_the_host_waits_once_for_each_call_of_the_model():
    loaded, calls = random_model(**FEATURES), []
    episodes, _ = episodes_of(loaded), loaded.model.register_forward_pre_hook(lambda *_: calls.append(1))
    with Reads() as reads:
        generate(loaded, episodes, buckets_of(loaded, episodes, 10_000))
    assert reads.names == ["cpu"] * (len(calls) - 3)  # It does not wait for the three batches' prompts.


@pytest.mark.parametrize("model_class", [None, own_code.ForwardOnly])
def test_a_cancel_check_comes_after_every_step(model_class):
    loaded, checks = random_model(model_class=model_class), []
    decoder = loaded.family.decoder(loaded.model, Buckets(10_000))
    loaded.model.register_forward_pre_hook(lambda *_: checks.append("call"))
    next(decoder.generate([episodes_of(loaded)], lambda: checks.append(threading.current_thread())))
    assert set(checks) == {"call", threading.current_thread()} and ("call", "call") not in pairwise(checks)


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
