"""What arcring may assume of a user's subclass."""

import pytest
import torch
from torch import nn

from arcring.config.plugins import as_plugin
from arcring.config.values import build
from arcring.errors import UserError
from arcring.model.blocks import DecoderBlock
from arcring.model.building import autocast_for, build_model, supports_cache
from arcring.model.transformer import Transformer
from arcring.optim.optimizer import Optimizer
from arcring.runtime.world import World
from arcring.training.parallelize import _units

SMALL = {"encoder_layers": 1, "decoder_layers": 1, "task_embedding": True, "task_modulation": True, "task_gates": True}


def make(model_class=None, **values):
    return build_model(build(SMALL | values | {"model_class": as_plugin("model_class", model_class)}), 50)


@pytest.mark.parametrize(("method", "cached"), [("forward", False), ("_compute", False), ("decode", True)])
def test_the_cache_never_bypasses_a_blocks_own_code(method, cached):
    model = make()
    model.decoder[0].__class__ = type("Own", (DecoderBlock,), {method: lambda *inputs: None})
    assert supports_cache(model) == cached


@pytest.mark.parametrize("method", ["forward", "encode", "embed", "logits"])
def test_a_model_that_may_reach_into_its_blocks_is_one_unit(method):
    assert len(_units(make(), 1)) == 2
    assert not _units(make(type("Own", (Transformer,), {method: lambda *inputs: None})), 1)


def test_a_block_that_is_built_by_itself_starts_like_the_stock_ones():
    model = make()
    alone = DecoderBlock(model.settings, 50, 0.0)
    for ours, stock in zip(alone.parameters(), model.decoder[0].parameters(), strict=True):
        assert ours.std().item() == pytest.approx(stock.std().item(), rel=0.1)


def test_the_gates_of_a_wrapped_transformer_shrink():
    model = nn.Sequential(make())
    Optimizer(model, build({"gate_sparsity": 1000.0}).optim, World(torch.device("cpu"))).step(1.0)
    assert not model[0].task_gates.any()


def test_batch_norm_in_bfloat16_is_refused_by_name():
    with pytest.raises(UserError, match="BatchNorm1d"):
        autocast_for(nn.BatchNorm1d(2), torch.bfloat16)
