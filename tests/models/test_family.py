"""What arcring may assume of a user's subclass."""

import pytest
import torch
from torch import nn

from arcring.config.plugins import as_plugin
from arcring.config.values import build
from arcring.errors import UserError
from arcring.models.family import autocast_for, family_of
from arcring.models.grid.transformer import DecoderBlock, Transformer
from arcring.optim.optimizer import Optimizer
from arcring.runtime.world import World
from tests import own_code

SMALL = {"encoder_layers": 1, "decoder_layers": 1, "task_embedding": True, "task_modulation": True, "task_gates": True}


def family(model_class=None, **values):
    return family_of(build(SMALL | values | {"model_class": as_plugin("model_class", model_class)}))


def make(model_class=None, **values):
    return family(model_class, **values).build(50)


class InUnits(Transformer):
    def __init__(self, *arguments, tied=False):
        super().__init__(*arguments)
        if tied:
            self.decoder[0].qkv.weight = self.encoder[0].qkv.weight

    def fsdp_units(self):
        return [*self.encoder, *self.decoder]


@pytest.mark.parametrize(("model_class", "units"), [(None, 2), (InUnits, 2), (type("Own", (Transformer,), {}), 0)])
def test_a_users_model_is_one_fsdp_unit_unless_it_names_others(model_class, units):
    assert len(family(model_class, fsdp_unit_size=1).fsdp_units(make(model_class))) == units
    assert not family(model_class).fsdp_units(make(model_class))


def test_a_unit_that_shares_a_weight_is_refused():
    tied = family(InUnits, fsdp_unit_size=1, model_args=("tied=true",))
    with pytest.raises(UserError, match="shares a weight"):
        tied.fsdp_units(tied.build(1))


def test_model_args_have_one_spelling_and_a_mistake_in_them_is_named():
    given = ("b = 'x'", "a=[1,2.5]", "c={d = true}", "b='y'")
    assert family(InUnits, model_args=given).settings.model.model_args == ("a=[1, 2.5]", 'b="y"', 'c={"d"=true}')
    with pytest.raises(UserError, match="tied=False is not KEY=VALUE with a TOML value"):
        make(InUnits, model_args=("tied=False",))
    with pytest.raises(UserError, match="unexpected keyword argument 'tide'"):
        make(InUnits, model_args=("tide=true",))


def test_the_cache_of_a_model_that_loops_is_measured():
    stock, looped = (family(each) for each in (None, own_code.ForwardOnly))
    assert stock.activations(stock.build(1).eval()).cached == stock.activations().cached == 2 * 4 * 32
    assert looped.activations(looped.build(1).eval()).cached == 2 * 2 * 64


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
