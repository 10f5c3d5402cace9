"""The trainer on every topology against the plain unsharded model on padded batches."""

import pickle
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.distributed.fsdp import FSDPModule

from arcring.bench.parity import TOLERANCES, differences, trainer_outcome
from arcring.bench.reference import reference_outcome
from arcring.config.plugins import as_plugin
from arcring.config.values import build
from arcring.data.batches import local_batch, micro_batch
from arcring.data.episodes import Episode
from arcring.models.family import family_of
from arcring.models.grid.tokenizer import Tokenizer
from arcring.optim.metrics import Metrics
from arcring.runtime.world import Topology, join_world
from arcring.tasks.task import Pair
from arcring.training.trainer import Trainer
from tests import own_code
from tests.ranks import run_ranks
from tests.training.operations import recording, stuck

MODEL = {"encoder_layers": 2, "decoder_layers": 2, "width": 12, "heads": 2, "head_dim": 8, "feed_forward_width": 10}
BASE = MODEL | {"max_side": 14, "dropout": 0.0}
UNITS = {"fsdp_unit_size": 1}
TASK_ROWS = 2  # Fewer than the ranks, so that some shards are empty.


def episode(pairs, query, answer, seed):
    random = np.random.default_rng(seed)

    def grid(shape):
        return random.integers(0, 10, shape, dtype=np.uint8)

    context = [Pair(grid(query), grid(answer)) for _ in range(pairs)]
    return Episode(context, range(1, pairs + 1), grid(query), grid(answer), task_row=seed % TASK_ROWS)


# The first is long enough for the fused kernels. One has no context, and one a decoder shorter than the largest ring.
SHAPES = [(1, (14, 13), (13, 14)), (3, (3, 4), (2, 5)), (0, (2, 2), (3, 1)), (2, (5, 5), (4, 6)), (1, (1, 1), (1, 1))]
MIXED = [episode(*shape, seed) for seed, shape in enumerate(SHAPES)]
ALONE = [each._replace(context=(), slots=()) for each in MIXED[1:]]
EXTRAS = {"query_in": "encoder", "task_embedding": True, "view_embedding": True, "neighbours": True}
EXTRAS |= {"objects": True, "copy_head": True, "task_gates": True, "upright_share": 0.5}
OWN = {"loss": as_plugin("loss", own_code.with_z_loss)}
CASES = {  # Settings, and the step's micro-batches.
    "offload": ({}, [MIXED]),
    "accumulation": (UNITS | {"cpu_offload": False, "recompute": "block"}, [MIXED[1:4], MIXED[4:]]),
    "token budget": (
        EXTRAS | UNITS | {"token_budget": 70, "recompute": "feed-forward", "reshard_after_forward": False},
        [MIXED[1:]],
    ),
    "no context": ({"cpu_offload": False, "fsdp_unit_size": 3000}, [ALONE]),
    "idle ranks": (EXTRAS | UNITS | {"recompute": "block", "optimizer": "muon"}, [ALONE[-1:]]),
    "own blocks": (EXTRAS | UNITS | OWN | {"model_class": as_plugin("model_class", own_code.Everything)}, [MIXED[1:]]),
    "own model": (OWN | {"model_class": as_plugin("model_class", own_code.ForwardOnly)}, [MIXED[1:3], MIXED[4:]]),
    "one shot": (UNITS | {"model_class": as_plugin("model_class", own_code.Looped), "neighbours": True}, [MIXED[1:]]),
}
RECORDED = [("accumulation", "zigzag"), ("token budget", "balanced"), ("idle ranks", "contiguous")]


def plain_model(values, weights=None):
    family = family_of(build(BASE | values))
    return family.build(TASK_ROWS) if weights is None else family.load(TASK_ROWS, weights)


def plain_outcome(values, episodes, weights=None):
    return reference_outcome(family_of(build(BASE | values)), plain_model(values, weights), episodes)


@cache
def expected():
    return {
        name: plain_outcome(values, [each for episodes in micro_batches for each in episodes])
        for name, (values, micro_batches) in CASES.items()
    }


def topologies(world):
    for ring_size in (size for size in range(1, world.size + 1) if world.size % size == 0):
        topology = Topology.connect(world, ring_size, "balanced")
        for layout in ("balanced", "zigzag", "contiguous") if ring_size > 1 else ("balanced",):
            yield replace(topology, layout=layout)


def run_cases(pickled):
    results, references = {}, pickle.loads(pickled)
    with join_world("cpu", threads=1) as world:
        every = list(topologies(world))
        for name, (values, micro_batches) in CASES.items():
            # Building a trainer costs as much as its step, so one serves all rings and layouts, at a rate of zero.
            trainer = Trainer(build(BASE | values), world, every[-1], TASK_ROWS)
            weights = differences(
                trainer.whole_weights(averaged=False),
                {name: torch.atleast_1d(each) for name, each in plain_model(values).named_parameters()},
            )
            for topology in every:
                trainer.topology = topology
                watched = (name, topology.layout) in RECORDED and world.size > 1
                with recording() if watched else nullcontext([]) as events:
                    outcome = trainer_outcome(trainer, micro_batches)
                    _, norm = trainer.update(0.0, Metrics(target_tokens=outcome.counts["target_tokens"]))
                results[name, topology.ring_size, topology.layout] = {
                    "loss": outcome.loss,
                    "counts": outcome.counts,
                    "norm": norm,
                    "gradients": differences(outcome.gradients, references[name].gradients),
                    "weights": max(weights.values()),
                    "events": events,
                    "units": sum(isinstance(module, FSDPModule) for module in trainer.model.modules()),
                    "passes": len(trainer.prepare(micro_batches[0]).passes),
                }
    return results


@pytest.fixture(scope="module", params=[1, 2, 3, 4], ids="world of {}".format)
def ranks(request):
    return run_ranks(run_cases, request.param, pickle.dumps(expected()), timeout=400)


def test_loss_counts_and_raw_gradients_equal_the_padded_reference(ranks):
    for results in ranks:
        for case, result in results.items():
            reference = expected()[case[0]]
            assert result["loss"] == pytest.approx(reference.loss, abs=1e-5), case
            assert result["counts"] == reference.counts, case
            assert result["gradients"].keys() == {
                name for name, each in plain_model(CASES[case[0]][0]).named_parameters() if each.requires_grad
            }
            assert max(result["gradients"].values()) <= 1e-4, (case, result["gradients"])


def test_the_update_takes_the_gradient_of_the_mean_loss(ranks):
    for results in ranks:
        for case, result in results.items():
            norm = torch.nn.utils.get_total_norm(expected()[case[0]].gradients.values())
            assert result["norm"] == pytest.approx(norm.item(), rel=1e-4), case


def test_initial_weights_do_not_depend_on_the_topology(ranks):
    assert {result["weights"] for results in ranks for result in results.values()} == {0.0}


def test_the_cases_reach_several_units_and_passes(ranks):
    assert [ranks[0][name, 1, "balanced"]["units"] for name in ("offload", "accumulation")] == [1, 5]
    assert len(ranks) > 2 or ranks[0]["token budget", 1, "balanced"]["passes"] > 1


def test_all_ranks_communicate_in_one_order(ranks):
    for case in ranks[0]:
        assert stuck([results[case]["events"] for results in ranks]) == {}, case
    if len(ranks) > 1:
        assert {type(event) for event in ranks[0]["accumulation", len(ranks), "zigzag"]["events"]} == {tuple, list}


def test_the_replay_finds_what_would_hang_nccl():
    def both(events):
        return [events(1), events(0)]

    gather, scatter = ((0, 1), "world", "gather", ()), ((0, 1), "world", "scatter", ())
    assert not stuck(both(lambda peer: [gather, [("send", peer, "ring", 3), ("recv_", peer, "ring", 3)]]))
    assert stuck(both(lambda peer: [[("send", peer, "ring", 3)], [("recv_", peer, "ring", 3)]]))
    assert stuck([[gather, scatter], [scatter, gather]])
    assert stuck([[gather, [("send", 1, "ring", 3)]], [[("recv_", 0, "ring", 3)], gather]])


def test_a_rank_tokenises_only_the_episodes_that_it_holds():
    tokenizer = Tokenizer(build(BASE).model)
    with patch.object(Tokenizer, "packed", autospec=True, side_effect=Tokenizer.packed) as calls:
        [batch] = micro_batch([MIXED[1]] * 8, tokenizer, Topology(ring_size=4, rank=1)).passes
    assert sum(len(call.args[1]) for call in calls.call_args_list) == len(batch.owners.unique()) == 2


def run_until_some_are_solved():
    with join_world("cpu", threads=1) as world:
        trainer = Trainer(build(BASE), world, Topology.connect(world, 2, "zigzag"), TASK_ROWS)
        for _ in range(80):
            weights = trainer.whole_weights(averaged=False)
            outcome = trainer_outcome(trainer, [MIXED[1:]])
            if outcome.counts["solved"]:
                break
            trainer.update(3e-2, Metrics(target_tokens=outcome.counts["target_tokens"]))
        return outcome, weights


def test_a_trained_model_has_the_same_gradients_and_solved_count():
    outcome, weights = run_ranks(run_until_some_are_solved, 2)[0]
    reference = plain_outcome({}, MIXED[1:], weights)
    assert 0 < reference.counts["solved"] < reference.counts["examples"]
    assert outcome.counts == reference.counts
    assert max(differences(outcome.gradients, reference.gradients).values()) <= 1e-4


def run_with_changing_terms():
    with join_world("cpu", threads=1) as world:
        settings = build(BASE | {"loss": as_plugin("loss", own_code.by_symbol)})
        trainer = Trainer(settings, world, Topology.connect(world, 1, "balanced"), TASK_ROWS)
        for number, episodes in enumerate([MIXED[1:4], MIXED[4:]]):  # The second leaves one rank without tokens.
            trainer.accumulate(trainer.prepare([each._replace(source=str(each.task_row)) for each in episodes]), number)
        return trainer.update(0.0)[0]


def test_terms_that_differ_between_ranks_and_micro_batches_and_the_sources_are_summed_by_name():
    model, terms, sources = plain_model({}), Counter(), Counter()
    for each in MIXED[1:]:
        batch = local_batch([each], model.tokenizer, torch.device("cpu"))
        logits, targets = model(batch.encoder, batch.decoder, batch.attention()), batch.targets
        own = own_code.by_symbol(logits[batch.target_rows], targets[batch.target_rows], None)
        terms.update({name: values.sum().item() for name, values in own.items()})
        sources[str(each.task_row)] += sum(own.values()).sum().item()
    for metrics in run_ranks(run_with_changing_terms, 2):
        assert metrics.terms == pytest.approx(dict(terms), rel=1e-5)
        assert {name: sums["loss"] for name, sums in metrics.sources.items()} == pytest.approx(dict(sources), rel=1e-5)
        assert [each["share"] for each in metrics.as_logged()["by_source"].values()] == [0.5, 0.5]


def run_compiled():
    counter, compile_, frames = CompileCounter(), torch.compile, []
    with (
        join_world("cpu", threads=1) as world,
        patch.object(torch, "compile", lambda function, **options: compile_(function, **options, backend=counter)),
    ):
        trainer = Trainer(build(BASE | {"compile": True}), world, Topology(), TASK_ROWS)
        outcome = trainer_outcome(trainer, [MIXED])
        # The last two give a stream as many tokens as the model has channels, and as a head has.
        for episodes in MIXED[1:2], MIXED[2:], [episode(1, (2, 3), (3, 2), 0)], [episode(1, (2, 2), (2, 2), 0)]:
            frames.append(counter.frame_count)
            trainer.update(1e-3, Metrics(target_tokens=1))
            trainer_outcome(trainer, [episodes])
        return outcome, [*frames, counter.frame_count]


def test_compiled_blocks_serve_every_batch_shape():
    [(outcome, frames)] = run_ranks(run_compiled, 1)
    assert frames[0] > 0
    assert set(frames) == {frames[0]}
    assert max(differences(outcome.gradients, expected()["offload"].gradients).values()) <= 1e-4


def run_in_bfloat16():
    with join_world("cpu", threads=1) as world:
        values, micro_batches = CASES["accumulation"]
        settings = build(BASE | values | {"precision": "bfloat16"})
        return trainer_outcome(Trainer(settings, world, Topology.connect(world, 2, "zigzag"), TASK_ROWS), micro_batches)


def test_bfloat16_stays_within_its_tolerance_and_keeps_float32_gradients():
    outcome = run_ranks(run_in_bfloat16, 2)[0]
    assert {gradient.dtype for gradient in outcome.gradients.values()} == {torch.float32}
    assert max(differences(outcome.gradients, expected()["accumulation"].gradients).values()) > 1e-4
    assert max(differences(outcome.gradients, expected()["accumulation"].gradients).values()) <= TOLERANCES["bfloat16"]
