"""Pretrained models through the ring, FSDP2 and the cache, against plain Transformers on one episode at a time."""

import copy
import json
import pickle
import re
from collections import ChainMap
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from arcring.bench.parity import differences, trainer_outcome
from arcring.config.prompt import as_stored
from arcring.data.augmentation import View
from arcring.data.batches import fitted, local_batch, never_cancel
from arcring.data.episodes import Episode
from arcring.errors import UserError
from arcring.inference import adaptation, plan
from arcring.inference.adaptation import Steps
from arcring.inference.loading import LoadedModel
from arcring.inference.options import AdaptationSettings
from arcring.inference.runner import Runner
from arcring.models.adapter import with_adapter
from arcring.models.buckets import Buckets
from arcring.models.family import family_of
from arcring.models.pretrained import family as pretrained
from arcring.models.pretrained.export import save_model as export
from arcring.models.pretrained.prompt import TextAnswer
from arcring.optim.metrics import Metrics
from arcring.runtime.world import Topology, World, join_world
from arcring.tasks.task import Pair, Task, TaskSet
from arcring.training.trainer import Trainer
from tests.inference.examples import random_tasks
from tests.pretrained.models import (
    CONFIGS,
    KNOWN,
    as_text,
    auto_class,
    prompt_of,
    save_model,
    settings_of,
    token_log_probabilities,
)
from tests.ranks import run_ranks

RANDOM = np.random.default_rng(0)
CASES = {
    "llama": {"fsdp_unit_size": 1, "recompute": "block"},
    "qwen2": {"lora_rank": 2, "token_budget": 20, "fsdp_unit_size": 1},
    "gpt2": {"lora_rank": 2, "lora_alpha": 8.0},
    "t5": {"fsdp_unit_size": 1, "recompute": "block"},
    "umt5": {"recompute": "feed-forward", "cpu_offload": False},
}


def episode(pairs, *shapes, view=0):
    query, answer, *others = (RANDOM.integers(0, 10, shape, dtype=np.uint8) for shape in shapes * (1 + pairs))
    context = list(map(Pair, others[::2], others[1::2]))
    return Episode(context, range(1, pairs + 1), query, answer, View(view))


EPISODES = [episode(2, (3, 2), (2, 4), view=5), episode(0, (1, 1), (1, 1)), episode(1, (2, 3), (2, 3))]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Llama's weights are in bfloat16 and in several files."""
    options = {"llama": {"dtype": torch.bfloat16, "shard": "20KB"}}
    return {kind: save_model(tmp_path_factory.mktemp(kind), kind, **options.get(kind, {})) for kind in CONFIGS}


@pytest.fixture(scope="module")
def exported(folders, tmp_path_factory):
    """Each model with its vocabulary cut, and its tokenizer, as plain Transformers loads them."""
    loaded = {}
    for kind, folder in folders.items():
        export(settings_of(folder), {}, out := tmp_path_factory.mktemp("export"), torch.float32, adapter=False)
        model = auto_class(transformers.AutoConfig.from_pretrained(out)).from_pretrained(out)
        loaded[kind] = model, transformers.AutoTokenizer.from_pretrained(out)
    return loaded


def ids_of(tokenizer, episode, grid):
    texts = prompt_of(episode), as_text(episode.view.apply(grid)) + "<|im_end|>"
    return [tokenizer(text, add_special_tokens=False).input_ids for text in texts]


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_prompt_is_nvarcs_and_an_exports_tokenizer_gives_its_ids(folders, exported, kind):
    tokenizer, grids = exported[kind][1], (np.array(each, np.uint8) for each in ([[1, 2], [3, 4]], [[2, 1], [4, 3]]))
    example, ours = Episode((), (), *grids), family_of(settings_of(folders[kind])).tokenizer
    prompt, answer = [14, 11, 10, 1, 2, 10, 3, 4, 15, 14, 12, 10], [2, 1, 10, 4, 3, 15]
    assert ids_of(tokenizer, example, example.answer) == [prompt, answer]
    assert tokenizer.decode(answer, skip_special_tokens=True) == "21\n43"
    tokens = ours.packed([example])
    streams = [prompt, [13, *answer[:-1]]] if "t5" in kind else [[], prompt + answer[:-1]]
    assert [each[:, 0].tolist() for each in tokens[:2]] == streams and tokens.targets[-6:].tolist() == answer
    for each in EPISODES:
        assert ours.lengths(each) == tuple(map(len, ours.packed([each])[:2]))


def test_the_cut_vocabulary_keeps_the_rows_of_known_tokens_and_spells_the_others(folders, exported, tmp_path):
    whole = transformers.AutoModelForCausalLM.from_pretrained(folders["qwen2"])
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(model, table)().weight for model in (whole, exported["qwen2"][0]))
        assert len(new) == 16 and torch.equal(new[:11], old[[KNOWN.index(text) for text in "0123456789\n"]])
        torch.testing.assert_close(new[11], old[[KNOWN.index(letter) for letter in "user"]].mean(0))
    square = family_of(settings_of(save_model(tmp_path, "gpt2", n_positions=40))).plain_model().transformer
    assert (len(square.wte.weight), len(square.wpe.weight)) == (16, 40)
    tied = exported["llama"][0]
    assert tied.get_input_embeddings().weight is tied.get_output_embeddings().weight


def outcomes_on_ranks(folders):
    outcomes = {}
    with join_world("cpu", threads=1) as world:
        ring = Topology.connect(world, world.size, "zigzag")
        for kind, values in CASES.items():
            trainer = Trainer(settings_of(folders[kind], **values), world, ring)
            for layout, episodes in (("zigzag", EPISODES), ("balanced", EPISODES[1:2])):  # The second idles ranks.
                trainer.topology = replace(ring, layout=layout)
                outcomes[kind, len(episodes)] = outcome = trainer_outcome(trainer, [episodes])
                trainer.update(0.0, Metrics(target_tokens=outcome.counts["target_tokens"]))
    return pickle.dumps(outcomes)


def test_loss_and_gradients_equal_those_of_plain_transformers(folders, exported):
    outcomes = pickle.loads(run_ranks(outcomes_on_ranks, 3, folders)[0])
    for (kind, count), ours in outcomes.items():
        model = family_of(settings_of(folders[kind], **CASES[kind])).plain_model(attention="eager").float().eval()
        episodes = EPISODES if count > 1 else EPISODES[1:2]
        ids = [ids_of(exported[kind][1], each, each.answer) for each in episodes]
        scores = torch.cat([token_log_probabilities(model, *each) for each in ids])
        (-scores.mean()).backward()
        expected = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
        assert ours.counts["target_tokens"] == len(scores) and ours.gradients.keys() == expected.keys(), kind
        assert ours.loss == pytest.approx(-scores.mean().item(), rel=1e-5), kind
        assert max(differences(ours.gradients, expected).values()) < 1e-4, kind


@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_answers_are_the_likeliest_valid_grids_and_have_plain_log_probabilities(folders, exported, kind):
    family, (plain, tokenizer) = family_of(settings_of(folders[kind])), exported[kind]
    model, episodes = family.build(1).eval(), [each._replace(answer=None) for each in EPISODES]
    [answers] = family.decoder(model, Buckets(10_000)).generate([episodes])
    [in_turns] = family.decoder(model, Buckets(50)).generate([episodes])
    queries = [(each, [found.grid, each.query, found.runner_up]) for each, found in zip(episodes, answers, strict=True)]
    [rescored] = family.decoder(model, Buckets(10_000)).log_probabilities([queries])
    for (each, grids), found, other, scores in zip(queries, answers, in_turns, rescored, strict=True):
        assert np.array_equal(found.grid, other.grid) and (found.grid != found.runner_up).sum() == 1
        ids = [ids_of(tokenizer, each, grid) for grid in grids]
        expected = [token_log_probabilities(plain, *pair)[-len(pair[1]) :].sum().item() for pair in ids]
        assert [found.log_probability, *scores] == pytest.approx([expected[0], *expected], abs=1e-3)
        (prompt, answer), start = ids[0], 1 if "t5" in kind else len(ids[0][0])
        rules = TextAnswer(family.tokenizer, each)
        written = plain.generate(
            torch.tensor([prompt]),
            max_new_tokens=len(answer),
            prefix_allowed_tokens_fn=lambda _, ids, rules=rules, start=start: list(rules.allowed(ids[start:].tolist())),
        )
        assert written[0, start:].tolist() == answer


@pytest.mark.parametrize("kind", ["llama", "qwen2", "t5"])
@torch.no_grad()
def test_the_search_finds_the_valid_grids_that_trying_every_token_finds(tmp_path, kind):
    """The output layer favours two colours and the marks, so that many grids are likely."""
    family = family_of(settings_of(save_model(tmp_path, kind), max_side=3, search_threshold=0.001))
    model, plain = family.build(1).eval(), family.plain_model(attention="eager").eval()
    favoured = torch.tensor([2.0 * (token in (1, 2, 10, 15)) for token in range(16)])
    for each in (model, plain):
        each.get_output_embeddings().register_forward_hook(lambda _, __, logits: 0.3 * logits + favoured)

    def over_the_threshold(prompt, tokens=(), score=0.0):
        if tokens[-1:] == (15,):
            rows = "".join("0123456789\n????"[token] for token in tokens[:-1]).split("\n")
            is_valid = all(re.fullmatch(r"\d{1,3}", row) and len(row) == len(rows[0]) for row in rows)
            return {"\n".join(rows): score} if is_valid and len(rows) <= 3 else {}
        inputs = {"input_ids": torch.tensor([[*prompt, *tokens]])}
        if kind == "t5":
            inputs = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([[13, *tokens]])}
        scores = (score + plain(**inputs).logits[0, -1].log_softmax(0)).tolist()
        likely = [(token, total) for token, total in enumerate(scores) if total > np.log(0.001)]
        return dict(ChainMap(*(over_the_threshold(prompt, (*tokens, token), total) for token, total in likely)))

    episodes = [each._replace(answer=None) for each in EPISODES[:2]]
    [answers] = family.decoder(model, Buckets(10_000)).generate([episodes])
    for each, answer in zip(episodes, answers, strict=True):
        expected = over_the_threshold(max(family.tokenizer.text(each)[:2], key=len))
        found = {as_text(each.view.apply(grid)): score for grid, score in [answer[:2], *answer.others]}
        assert len(expected) > 4 and len(found) == 1 + len(answer.others)
        greedy = as_text(each.view.apply(answer.grid))
        assert found == pytest.approx({greedy: answer.log_probability} | expected, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "values"), [("llama", {"precision": "bfloat16"}), ("gpt2", {"lora_rank": 2}), ("t5", {})]
)
def test_adaptation_trains_an_adapter_over_the_one_copy_of_the_weights(folders, kind, values, monkeypatch):
    loaded = LoadedModel(settings_of(folders[kind], recolour_rate=0, **values), {}, {}, torch.device("cpu"))
    before, tasks = copy.deepcopy(loaded.model.state_dict()), random_tasks(4).select([3])
    batch = local_batch([Episode((), (), *each) for each in tasks[0].demos], loaded.family.tokenizer, loaded.device)

    def adapted(**options):
        model = adaptation.adapt(loaded, tasks, AdaptationSettings(**options), Steps(8), never_cancel).model
        logits = loaded.family.logits(model, batch.encoder, batch.decoder, batch.attention())[0]
        return model, torch.nn.functional.cross_entropy(logits, batch.targets).item()

    (model, loss), shared = adapted(), {each.data_ptr() for each in loaded.model.parameters()}
    trained = {name for name, each in model.named_parameters() if each.requires_grad}
    assert trained == {name for name, each in model.named_parameters() if each.data_ptr() not in shared}
    assert any("adapter" in name for name in trained) and loss < adapted(adapt_lr=1e-9)[1] - 0.05
    assert all(each.requires_grad for each in adapted(adapt_lora_rank=0)[0].parameters())
    torch.testing.assert_close(loaded.model.state_dict(), before, rtol=0, atol=0)
    monkeypatch.setattr(adaptation, "batch_bytes", lambda _: 1)  # So the blocks are recomputed.
    assert adapted()[1] == loss


def test_only_grids_within_the_largest_side_and_the_models_positions_can_be_written(folders):
    tokenizer = family_of(settings_of(folders["llama"], max_side=3)).tokenizer

    def shapes(answer, tokens=()):
        allowed = [token for token in answer.allowed(tokens) if token not in range(1, 10)]
        return set().union(*(shapes(answer, [*tokens, each]) for each in allowed)) or {answer.grid(tokens).shape}

    every = {(height, width) for height in (1, 2, 3) for width in (1, 2, 3)}
    assert shapes(TextAnswer(tokenizer, EPISODES[1]._replace(answer=None))) == every
    for room in range(2, 13):
        tokenizer.positions = 8 + room
        fitting = {(height, width) for height, width in every if height * (width + 1) <= room}
        assert shapes(TextAnswer(tokenizer, EPISODES[1]._replace(answer=None))) == fitting


@pytest.mark.parametrize(("side", "query", "shape"), [(30, 1, (30, 30)), (96, 1, (9, 96)), (96, 20, (43, 96))])
def test_an_answer_that_never_ends_is_bounded_by_arcs_largest_or_by_its_prompt(folders, side, query, shape):
    tokenizer, tokens = family_of(settings_of(folders["t5"], max_side=side)).tokenizer, []
    answer = TextAnswer(tokenizer, Episode((), (), np.zeros((query, query), np.uint8), None))
    while allowed := answer.allowed(tokens):
        tokens.append(min(allowed))
    assert answer.grid(tokens).shape == shape


def test_an_episode_that_is_too_long_drops_demonstrations(folders):
    tokenizer = family_of(settings_of(folders["gpt2"])).tokenizer
    shortened = fitted(episode(5, (3, 3), (3, 3)), tokenizer)
    assert (len(shortened.context), shortened.dropped, tokenizer.lengths(shortened)) == (2, 3, (0, 89))
    assert fitted(episode(0, (7, 7), (7, 7)), tokenizer) is None


def test_what_is_too_long_for_the_model_is_left_out_of_a_solve_and_not_counted(folders):
    small, large = (np.ones((side, side), np.uint8) for side in (2, 10))
    pairs = [Pair(small, small), Pair(large, large)]
    tasks = [Task("mixed", pairs, [Pair(small, None)]), Task("long", pairs[1:], [Pair(large, None)])]
    loaded = LoadedModel(settings_of(folders["gpt2"], max_side=10, views=1), {}, {}, torch.device("cpu"))
    runner = Runner([loaded], TaskSet.from_tasks(tasks), World(loaded.device), AdaptationSettings(4))
    runner.run()
    assert runner.summary() == "Adapted 1 of 2 tasks, with 4 steps each. Answered 1 of 2 tasks under 1 view."
    assert [plan._fits(Episode((), (), small, None), "10:" + "1" * 10 * rows, loaded) for rows in (8, 9)] == [1, 0]


def test_large_frozen_weights_stay_in_their_format_and_give_the_same_answers(folders, monkeypatch):
    family, results = family_of(settings_of(folders["llama"], lora_rank=2)), []
    for largest in (1 << 30, 0):
        monkeypatch.setattr(pretrained, "LARGEST_WIDENED_BYTES", largest)
        model = family.build(1).eval()
        results += family.decoder(model, Buckets(10_000)).generate([[EPISODES[0]._replace(answer=None)]])
    assert {each.dtype for each in model.parameters()} == {torch.float32, torch.bfloat16}
    assert results[0][0].log_probability == results[1][0].log_probability


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_the_dropout_is_that_of_the_flag(folders, kind):
    for rate in (0.0, 0.3):
        family = family_of(settings_of(folders[kind], dropout=rate))
        model, batch = family.build(1), local_batch(EPISODES, family.tokenizer, torch.device("cpu"))
        first, second = (family.logits(model, batch.encoder, batch.decoder, batch.attention())[0] for _ in range(2))
        assert torch.equal(first, second) == (not rate)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_gives_the_same_logits_with_a_bias_and_both_kinds_of_adapter(folders, monkeypatch):
    family, logits, products = family_of(settings_of(folders["qwen2"], lora_rank=2)), [], []
    batch = local_batch([episode(3, (4, 4), (4, 4))], family.tokenizer, torch.device("cpu"))
    for prefers in (False, True):
        monkeypatch.setattr(pretrained, "_prefers_onednn", lambda prefers=prefers: prefers)
        model, generator = with_adapter(family.build(1), 2, torch.float32, 0), torch.Generator().manual_seed(0)
        with torch.no_grad(), torch.profiler.profile() as profile:
            for parameter in model.parameters():
                parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
            logits += family.logits(model, batch.encoder, batch.decoder, batch.attention())
        products.append(any(each.name == "aten::mkldnn_linear" for each in profile.events()))
    assert products == [False, True]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_another_format_has_its_own_tokens(folders):
    class Short:
        start, before_input, before_output, after_output, between_rows = ["s"], ["i"], ["t"], "z", "|"

    tokenizer = family_of(settings_of(folders["llama"], prompt_format=as_stored(Short))).tokenizer
    one = Episode((), (), np.array([[1], [2]], np.uint8), np.array([[3]], np.uint8))
    assert "".join(tokenizer.vocabulary[each] for each in tokenizer.text(one)[1]) == "si1|2t3z"
    Short.start = "s"
    with pytest.raises(UserError, match="start is 's', but must be a list"):
        as_stored(Short)


def quantise(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"bits": 4}}))


def with_own_code(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (folder / "own.py").write_text("raise SystemExit")


@pytest.mark.parametrize(
    ("kind", "spoil", "words"),
    [
        ("llama", lambda folder: next(folder.glob("model-*")).unlink(), r"safetensors is missing"),
        ("llama", lambda folder: next(folder.glob("model-*")).write_bytes(b"torn"), r"safetensors is damaged"),
        ("llama", lambda folder: (folder / "model.safetensors.index.json").unlink(), "Only safetensors"),
        ("llama", lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
        ("llama", lambda folder: folder.rename(folder.with_name("moved")), "config.json"),
        ("llama", quantise, "quantised"),
        ("llama", with_own_code, "never runs code"),
        ("gemma2", lambda folder: None, "soft-capped"),
        ("bert", lambda folder: None, "to be causal"),
        ("mamba", lambda folder: None, "The ring does not support"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_with_the_cause(tmp_path, kind, spoil, words):
    spoil(save_model(tmp_path / "model", kind, shard="20KB", head_dim=8))
    with pytest.raises(UserError, match=words):
        family_of(settings_of(tmp_path / "model")).base_fingerprint()
