"""Pretrained models through the ring, FSDP2 and the cache, against plain Transformers on one episode at a time."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from arcring.bench.parity import differences, trainer_outcome
from arcring.config.prompt import as_stored
from arcring.data.augmentation import View
from arcring.data.batches import fitted
from arcring.data.episodes import Episode
from arcring.errors import UserError
from arcring.models.buckets import Buckets
from arcring.models.family import family_of
from arcring.models.pretrained import family as pretrained
from arcring.models.pretrained.export import save_model as export
from arcring.models.pretrained.prompt import TextAnswer
from arcring.optim.metrics import Metrics
from arcring.runtime.world import Topology, join_world
from arcring.tasks.task import Pair
from arcring.training.trainer import Trainer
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


def test_the_cut_vocabulary_keeps_the_rows_of_known_tokens_and_spells_the_others(folders, exported):
    whole = transformers.AutoModelForCausalLM.from_pretrained(folders["qwen2"])
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(model, table)().weight for model in (whole, exported["qwen2"][0]))
        assert len(new) == 16 and torch.equal(new[:11], old[[KNOWN.index(text) for text in "0123456789\n"]])
        torch.testing.assert_close(new[11], old[[KNOWN.index(letter) for letter in "user"]].mean(0))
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


def test_an_episode_that_is_too_long_drops_demonstrations(folders):
    tokenizer = family_of(settings_of(folders["gpt2"])).tokenizer
    shortened = fitted(episode(5, (3, 3), (3, 3)), tokenizer)
    assert (len(shortened.context), shortened.dropped, tokenizer.lengths(shortened)) == (2, 3, (0, 89))
    assert fitted(episode(0, (7, 7), (7, 7)), tokenizer) is None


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
    from arcring.data.batches import local_batch

    for rate in (0.0, 0.3):
        family = family_of(settings_of(folders[kind], dropout=rate))
        model, batch = family.build(1), local_batch(EPISODES, family.tokenizer, torch.device("cpu"))
        first, second = (family.logits(model, batch.encoder, batch.decoder, batch.attention())[0] for _ in range(2))
        assert torch.equal(first, second) == (not rate)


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
        ("mamba", lambda folder: None, "The ring does not support"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_with_the_cause(tmp_path, kind, spoil, words):
    spoil(save_model(tmp_path / "model", kind, shard="20KB", head_dim=8))
    with pytest.raises(UserError, match=words):
        family_of(settings_of(tmp_path / "model")).base_fingerprint()
