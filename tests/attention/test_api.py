"""`ring_attention` in one process: awkward tensors, torch's modes, memory, and the manual's example."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from arcring.attention import Layout, api, kernels, ring_attention
from arcring.attention.plan import plan_attention
from arcring.attention.ring import ring_backward, ring_forward
from tests.attention.reference import assert_exact, dense_attention, random_streams, with_gradients

MIXED = Layout([5, 0, 1, 300, 520], 1)  # Both padded and fused calls, causal or not.


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: torch.stack((x, x, x), 1)[:, 1],
        lambda x: torch.stack((x, x), 3)[..., 0],
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    ],
    ids=["fused projection", "last stride 2", "heads first", "tokens last"],
)
def test_strided_inputs_are_exact(view, causal):
    assert_exact(MIXED, MIXED, causal, prepare=view)


@pytest.mark.parametrize("layout", [MIXED, Layout([300], 1)])
def test_expanded_inputs_and_gradients_are_exact(layout):
    dout, q, k, v = random_streams(layout, layout)
    tensors = dout[:1, :1, :1].expand_as(q), q[:1].expand_as(q), k[:, :1].expand_as(k), v[:, :1].expand_as(v)
    expected = with_gradients(lambda *x: dense_attention(*x, layout.lengths, layout.lengths, False), *tensors)
    results = with_gradients(lambda *x: ring_attention(*x, layout, layout), *tensors)
    torch.testing.assert_close(results, expected, atol=1e-9, rtol=0)


def test_a_query_without_keys_gets_zeros_and_no_gradient():
    queries, keys = Layout([3, 2], 1), Layout([0, 4], 1)
    out, dq, *_ = with_gradients(lambda *x: ring_attention(*x, queries, keys), *random_streams(queries, keys))
    assert not out[:3].any() and not dq[:3].any()
    assert out[3:].all()


def test_blocks_with_far_apart_scores_merge_without_overflow():
    dout, q, k, v = random_streams(MIXED, MIXED)
    tensors = dout, 40 * q, 40 * k, v
    expected = with_gradients(lambda *x: dense_attention(*x, MIXED.lengths, MIXED.lengths, True), *tensors)
    results = with_gradients(lambda *x: ring_attention(*x, MIXED, MIXED, causal=True), *tensors)
    torch.testing.assert_close(results, expected, atol=1e-8, rtol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_a_nan_stays_in_its_own_sequence(causal):
    layout = Layout([7, 9, 6], 1)
    streams = random_streams(layout, layout)
    for stream in streams:
        stream[7:16] = torch.nan
    for result in with_gradients(lambda *x: ring_attention(*x, layout, layout, causal=causal), *streams):
        assert result[:7].isfinite().all() and result[16:].isfinite().all()


def test_autocast_and_inference_mode_change_nothing():
    layout = Layout([5, 31, 530], 1)
    dout, *inputs = (x.float() for x in random_streams(layout, layout, head_dim=5))

    def attend(*x):
        return ring_attention(*x, layout, layout, causal=True)

    with torch.inference_mode():  # First, so that the cached plan is made in this mode.
        inferred = attend(*inputs)
    expected = with_gradients(attend, dout, *inputs)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(with_gradients(attend, dout, *inputs), expected, atol=0, rtol=0)
    assert torch.equal(inferred, expected[0])


def test_backward_can_run_twice():
    inputs = [x.requires_grad_() for x in random_streams(MIXED, MIXED)[1:]]
    loss = ring_attention(*inputs, MIXED, MIXED, causal=True).square().sum()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), first, atol=0, rtol=0)


def test_equal_layouts_are_planned_once():
    q = torch.randn(11, 1, 2)
    before = api._cached_plan.cache_info().misses
    for _ in range(3):
        ring_attention(q, q, q, Layout([10, 0, 1], 1), Layout([10, 0, 1], 1))
    assert api._cached_plan.cache_info().misses == before + 1


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = result if isinstance(result, tuple) else [result]
        self.elements = max([self.elements, *(x.numel() for x in tensors if isinstance(x, torch.Tensor))])
        return result


@pytest.mark.parametrize("plain", [False, True])
def test_no_tensor_grows_with_the_square_of_the_length(plain, monkeypatch):
    monkeypatch.setattr(kernels, "CHUNK_SCORES", 1 << 15)
    if plain:
        monkeypatch.setattr(kernels, "candidates", lambda *_: [kernels.PLAIN])
    layout = Layout([2048], 1)
    streams = random_streams(layout, layout, heads=1)
    with LargestTensor() as largest:
        for causal in False, True:
            with_gradients(lambda *x, causal=causal: ring_attention(*x, layout, layout, causal=causal), *streams)
    assert largest.elements <= 2048 * 64


def test_a_rank_keeps_nothing_of_the_other_ranks_for_backward():
    def silent(sends, receives):
        return lambda: [tensor.zero_() for tensor in receives.values()]

    layout = Layout([1200], 4, "zigzag")
    q = torch.randn(300, 2, 4)
    _, kept = ring_forward(q, q, q, plan_attention(layout, layout, causal=True, rank=3).to("cpu"), silent)
    assert [x.shape for x in kept] == [(300, 2)]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("zigzag", "post work wait work work post work wait"), ("balanced", "work work post work work wait")],
)
def test_backward_has_local_work_to_do_during_every_exchange(kind, expected, monkeypatch):
    events = []

    def post(sends, receives):
        events.append("post")
        return lambda: events.append("wait") or [tensor.zero_() for tensor in receives.values()]

    kernel = kernels.PLAIN
    noting = kernel._replace(backward=lambda *x: events.append("work") or kernel.backward(*x))
    monkeypatch.setattr(kernels, "candidates", lambda *_: [noting])
    layout, q = Layout([1200], 2, kind), torch.randn(600, 1, 4)
    plan = plan_attention(layout, layout, causal=False, rank=0).to("cpu")
    out, kept = ring_forward(q, q, q, plan, post)
    events.clear()
    ring_backward(q, q, q, q, out, kept, plan, post)
    assert events == expected.split()


X, FIVE = torch.zeros(5, 2, 4), Layout([5], 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X[0], X, X, FIVE, FIVE), r"q must have the shape \(tokens, heads, head_dim\)"),
        ((X, None, X, FIVE, FIVE), "k must be a tensor"),
        ((X, X, X[..., :0], FIVE, FIVE), "v must have the shape"),
        ((X, X[:, :1], X, FIVE, FIVE), "k and v must have the same heads"),
        ((X, X, X[:4], FIVE, FIVE), "k has 5 and v has 4"),
        ((X, X[..., :2], X[..., :2], FIVE, FIVE), "the head_dim of q"),
        ((X[:, :1], X, X, FIVE, FIVE), r"heads of q \(1\) must be a multiple of the heads of k and v \(2\)"),
        ((X, X, X.double(), FIVE, FIVE), "one floating-point dtype"),
        ((X.long(), X.long(), X.long(), FIVE, FIVE), "one floating-point dtype"),
        ((X, X, X.to("meta"), FIVE, FIVE), "on one device"),
        ((X, X, X, [5], FIVE), "queries must be a Layout"),
        ((X[:4], X, X, FIVE, FIVE), "holds 5 queries and 5 keys, but q has 4 rows"),
        ((X, X, X, FIVE, Layout([2, 3], 1)), "1 sequences of queries and 2 of keys"),
        ((X, X, X, FIVE, Layout([5], 2)), "same ring_size"),
        ((X, X, X, Layout([10], 2), Layout([10], 2)), "A ring of 2 needs a process group"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ring_attention(*arguments)


@pytest.mark.parametrize("window", [3, (3,), (1, 2, 3), "ab", (-1, 0), (2, -1), (2.0, 0), (True, 0)], ids=str)
def test_a_bad_window_is_named(window):
    with pytest.raises(ValueError, match="window must be"):
        ring_attention(X, X, X, FIVE, FIVE, window=window)


@pytest.mark.parametrize("scale", [torch.nan, torch.inf, "1", True, torch.tensor(1.0)], ids=str)
def test_a_bad_scale_is_named(scale):
    with pytest.raises(ValueError, match="scale must be a finite number"):
        ring_attention(X, X, X, FIVE, FIVE, scale=scale)


@pytest.mark.parametrize("scale", [2, 0.01, 0, -0.5, np.float32(0.25)])
def test_any_scale_is_exact(scale):
    assert_exact(MIXED, MIXED, True, scale=scale)


@pytest.mark.parametrize(
    "window", [(0, 0), (300, 0), (130, 170), (None, 40), [np.int64(7), None], (10**12, 10**12)], ids=str
)
def test_windows_over_large_blocks_are_exact(window):
    assert_exact(MIXED, Layout([2, 3, 1, 700, 400], 1), False, window=window, heads=4, key_heads=2)


def test_grouped_heads_are_those_of_sdpa():
    layout = Layout([30], 1)
    _, q, k, v = random_streams(layout, layout, heads=6, key_heads=2)
    expected = scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), scale=0.3, enable_gqa=True)
    torch.testing.assert_close(ring_attention(q, k, v, layout, layout, scale=0.3), expected.transpose(0, 1))


def test_the_example_in_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs" / "ring-attention.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example, names)
    assert names["projection"].weight.grad.abs().sum() > 0
