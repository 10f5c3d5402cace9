import math
from dataclasses import replace

import pytest
import torch
from torch.distributed.tensor import DTensor

from arcring.config.settings import ModelSettings, OptimizerSettings, Settings, TrainingSettings
from arcring.models.family import family_of
from arcring.optim.muon import orthogonalise
from arcring.optim.optimizer import Optimizer
from arcring.runtime.world import World, gather, join_world, local, shard_rows
from arcring.training.parallelize import parallelize
from tests.ranks import run_ranks

# One hidden unit gives matrices with one row and with one column, and shards with nothing in them.
MODEL = ModelSettings(1, 1, 10, 1, 8, 1, max_side=3, task_embedding=True)
SETTINGS = OptimizerSettings(embedding_lr_scale=2, weight_decay=0.1, ema_decay=0.15)
ALONE = World(torch.device("cpu"))


def plain_model(seed=0, model=MODEL):
    return family_of(Settings(model=model, training=TrainingSettings(seed=seed))).build(1)


@torch.no_grad()
def set_gradients(model, step, world=ALONE):
    for parameter, whole in zip(model.parameters(), plain_model(100 + step, model.settings).parameters(), strict=True):
        parameter.grad, rows = torch.zeros_like(parameter), shard_rows(len(whole), world.rank, world.size)
        local(parameter.grad).copy_(whole[rows.start : rows.stop])


def train(model, settings, world=ALONE):
    optimizer, norms = Optimizer(model, settings, world), []
    for step in range(3):
        set_gradients(model, step, world)
        norms.append(optimizer.step(0.01, 0.5))
    return gather(optimizer.parameters, world), gather(optimizer.averaged, world), norms


def train_sharded(cases):
    with join_world("cpu", threads=1) as world:
        results = []
        for settings in cases:
            model = plain_model()
            parallelize(model, family_of(Settings()), world)
            assert all(isinstance(each, DTensor) for each in model.parameters())
            results.append(train(model, settings, world))
        return results


@pytest.mark.parametrize("ranks", [2, 3])
def test_sharded_updates_equal_unsharded_ones(ranks):
    cases = [replace(SETTINGS, optimizer=name) for name in ("adamw", "muon", "normuon")]
    for results in run_ranks(train_sharded, ranks, cases):
        for settings, result in zip(cases, results, strict=True):
            torch.testing.assert_close(result, train(plain_model(), settings), atol=1e-6, rtol=1e-6)


def test_gates_without_a_gradient_close_and_stay_closed():
    model = plain_model(model=replace(MODEL, task_gates=True))
    optimizer = Optimizer(model, replace(SETTINGS, gate_sparsity=0.5), ALONE)
    for expected in (0.1, 0.0, 0.0):
        set_gradients(model, 0)
        model.task_gates.grad.zero_()
        optimizer.step(0.2)
        torch.testing.assert_close(model.task_gates.data, torch.full_like(model.task_gates, expected))


def test_adamw_and_clipping_equal_torchs():
    settings = replace(SETTINGS, beta1=0.7, beta2=0.8, epsilon=1e-3, grad_clip=0.3)
    weights, _, norms = train(plain_model(), settings)
    model = plain_model()
    groups = [
        {"params": [each], **({"lr": 0.02, "weight_decay": 0} if "embedding" in name else {})}
        for name, each in model.named_parameters()
    ]
    reference = torch.optim.AdamW(groups, lr=0.01, betas=(0.7, 0.8), eps=1e-3, weight_decay=0.1)
    for step in range(3):
        set_gradients(model, step)
        torch._foreach_mul_([each.grad for each in model.parameters()], 0.5)
        assert norms[step] == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())
        reference.step()
    torch.testing.assert_close(weights, model.state_dict())


def test_muon_follows_torchs():
    weights, _, _ = train(plain_model(), replace(SETTINGS, optimizer="muon", grad_clip=0))
    model = plain_model()
    matrix = model.encoder[0].qkv.weight
    start = matrix.detach().clone()
    reference = torch.optim.Muon([matrix], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for step in range(3):
        set_gradients(model, step)
        reference.step()
    # torch orthogonalises in bfloat16.
    assert (weights["encoder.0.qkv.weight"] - matrix).norm() < 0.05 * (matrix - start).norm()


@pytest.mark.parametrize("shape", [(8, 32), (32, 8), (1, 5)])
def test_orthogonalising_takes_singular_values_near_one(shape):
    torch.manual_seed(0)
    result, zeros = orthogonalise([1e-6 * torch.randn(shape), torch.zeros(shape)], torch.float32)
    values = torch.linalg.svdvals(result)
    assert result.shape == shape and 0.65 < values.min() <= values.max() < 1.25
    assert not zeros.any()


def test_normuon_moves_every_row_equally_far():
    model = plain_model()
    before = model.encoder[0].qkv.weight.detach().clone()
    set_gradients(model, 0)
    Optimizer(model, OptimizerSettings(optimizer="normuon", weight_decay=0), ALONE).step(0.01)
    moved = (model.encoder[0].qkv.weight - before).square().mean(1).sqrt()
    torch.testing.assert_close(moved, torch.full_like(moved, 0.002))


def test_the_average_follows_its_decay():
    model = plain_model()
    optimizer, expected = Optimizer(model, SETTINGS, ALONE), model.head.weight.detach().clone()
    for step, decay in enumerate([0.1, 0.15, 0.15]):
        set_gradients(model, step)
        optimizer.step(0.01)
        expected = decay * expected + (1 - decay) * model.head.weight
    torch.testing.assert_close(optimizer.averaged["head.weight"], expected)


@pytest.mark.parametrize("name", ["adamw", "normuon"])
def test_moments_in_bfloat16_give_nearly_the_same_weights(name):
    settings = replace(SETTINGS, optimizer=name, optimizer_dtype="bfloat16")
    assert Optimizer(plain_model(), settings, ALONE).state["head.weight.exp_avg"].dtype == torch.bfloat16
    exact = train(plain_model(), replace(settings, optimizer_dtype="float32"))[0]
    torch.testing.assert_close(train(plain_model(), settings)[0], exact, atol=5e-4, rtol=0)


def test_a_gradient_that_is_not_finite_changes_nothing():
    model = plain_model()
    optimizer = Optimizer(model, replace(SETTINGS, optimizer="normuon"), ALONE)
    set_gradients(model, 0)
    model.head.weight.grad[0, 0] = math.inf
    assert not math.isfinite(optimizer.step(0.01))
    torch.testing.assert_close(model.state_dict(), plain_model().state_dict(), atol=0, rtol=0)
    assert optimizer.updates == 0 and not any(each.any() for each in optimizer.state.values())
    assert all(each.grad is None for each in model.parameters())
