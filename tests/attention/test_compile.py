"""torch.compile passes through the ring, and compiles once for all lengths."""

import pickle
import shutil
from unittest.mock import Mock

import pytest
import torch
import torch._inductor.config
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from arcring.attention import Layout, api, plan_layouts, ring_attention
from tests.attention.reference import assert_exact, dense_attention, random_streams, with_gradients
from tests.ranks import run_ranks


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def check_new_lengths(group):
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    attention, counter = compiled(ring_attention, dynamic=True)
    counts = set()  # The first call may be traced twice, to make the scale a constant.
    for kind, *lengths in (
        ("zigzag", [40, 70], [25, 33]),
        ("contiguous", [9, 0, 300, 8], [50, 4, 0, 30]),
        ("balanced", [400, 90, 80], [200, 60, 70]),
        ("zigzag", [99], [99]),
    ):
        keys, queries = plan_layouts(*lengths, size, kind)
        options = {"window": (20, 0), "scale": 0.4, "heads": 6, "key_heads": 3}
        assert_exact(queries, keys, True, rank=rank, group=group, attention=attention, **options)
        counts.add(counter.frame_count)
    assert len(counts) == 1


def check_whole_layer():
    """From a whole stream to a whole stream. Ranks that hold one token or none take part in every exchange."""
    size, rank = dist.get_world_size(), dist.get_rank()

    def layer(q, k, v, layout):
        q, k, v = (layout.shard(x, rank) for x in (q * 2, k, v))
        return layout.gather(ring_attention(q, k, v, layout, layout, causal=True).sin())

    function, counter = compiled(layer, dynamic=True)
    for lengths in [30, 7], [2, 1], [1, 1, 1, 1, 1]:
        layout = Layout(lengths, size)
        dout, *inputs = random_streams(layout, layout, heads=6)
        out, *grads = with_gradients(lambda *x, layout=layout: function(*x, layout), dout / size, *inputs)
        for grad in grads:
            dist.all_reduce(grad)
        expected = with_gradients(
            lambda q, k, v, lengths=lengths: dense_attention(q * 2, k, v, lengths, lengths, True).sin(), dout, *inputs
        )
        torch.testing.assert_close([out, *grads], expected, atol=1e-9, rtol=0)
    assert counter.frame_count == 1


def check_rings():
    group = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        check_new_lengths(group)
        layout = Layout([300, 20], 2, "balanced")  # An eager rank would keep the keys that a compiled one sends again.
        attention = compiled(ring_attention)[0] if dist.get_rank() else ring_attention
        assert_exact(layout, layout, True, rank=dist.get_rank(group), group=group, attention=attention)
    check_whole_layer()
    layout = Layout([3], 3, "contiguous")  # One key on each rank.
    assert_exact(layout, layout, True, rank=dist.get_rank(), attention=compiled(ring_attention)[0])


def test_a_compiled_ring_is_exact_and_new_lengths_do_not_recompile():
    run_ranks(check_rings, 3)


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_keeps_the_exchanges_of_a_rank_without_tokens(monkeypatch):
    """Nothing in such a rank's graph needs the operators' results, but other ranks may need its part."""
    monkeypatch.setattr(torch._inductor.config.cpp, "vec_isa_ok", False)  # Spares compiling a probe for each kind.
    for name in "ring_forward", "ring_backward":
        monkeypatch.setattr(api, name, Mock(wraps=getattr(api, name)))
    layout, projection = Layout([0], 1), torch.nn.Linear(4, 24, bias=False)

    def layer(x):
        return ring_attention(*projection(x).unflatten(1, (3, 2, 4)).unbind(1), layout, layout) * 2

    compiled(layer, "inductor")[0](torch.zeros(0, 4)).sum().backward()
    assert api.ring_forward.call_count == api.ring_backward.call_count == 1


def test_static_shapes_need_only_the_same_number_of_tokens():
    attention, counter = compiled(ring_attention)
    with torch.inference_mode():
        layouts = [Layout([12], 1), Layout([5, 7], 1, "balanced"), pickle.loads(pickle.dumps(Layout([1, 0, 3, 8], 1)))]
    for layout in layouts:
        assert_exact(layout, layout, True, attention=attention)
    assert counter.frame_count == 1


def test_a_layout_that_is_made_in_compiled_code_breaks_the_graph_and_works():
    def attention(q, k, v, queries, keys, **options):
        layout = Layout([5, 7], 1, "balanced")
        return ring_attention(q, k, v, layout, layout, **options)

    assert_exact(Layout([5, 7], 1), Layout([5, 7], 1), True, attention=torch.compile(attention, backend="eager"))


def test_it_compiles_under_activation_checkpointing():
    attention, _ = compiled(lambda *x, **options: checkpoint(ring_attention, *x, use_reentrant=False, **options))
    layout = Layout([5, 300], 1)
    assert_exact(layout, layout, True, attention=attention, prepare=torch.Tensor.bfloat16, atol=8e-2)


def test_the_operator_keeps_torchs_rules():
    layout = Layout([5, 0, 300], 1)
    inputs = [x.requires_grad_() for x in random_streams(layout, layout, heads=4, key_heads=2)[1:]]
    arguments = *inputs, layout._code, layout._code, None, 0, None, None
    torch.library.opcheck(api.attention_operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_a_compiled_call_names_rows_that_do_not_fit():
    attention, _ = compiled(ring_attention)
    x = torch.zeros(4, 1, 2)
    with pytest.raises(ValueError, match="holds 5 queries"):
        attention(x, x, x, Layout([5], 1), Layout([5], 1))


def test_a_layout_can_be_made_while_another_thread_compiles(monkeypatch):
    monkeypatch.setattr(torch.compiler, "_is_compiling_flag", True)
    assert len(Layout([6], 2, "zigzag").indices(0)) == 3
