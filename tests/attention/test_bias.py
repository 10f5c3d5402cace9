"""Self-attention with a relative position bias."""

import pickle
import random
import weakref
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from arcring.attention import Layout, kernels
from arcring.attention.kernels import CUDA_EFFICIENT, CUDA_FLASH, PLAIN
from arcring.attention.layout import KINDS
from arcring.attention.plan import plan_attention
from arcring.attention.ring import RingAttention, planned_attention, ring_backward, ring_forward
from tests.attention.reference import random_streams, visible_pairs
from tests.cuda.device import GpuMode, gpu
from tests.ranks import run_ranks

CPU = torch.device("cpu")
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.bfloat16: 3e-2}  # Of the largest value.


def dense(q, k, v, bias, lengths, causal, window, scale):
    reach, outputs = bias.shape[1] // 2, [q[:0] + k[:0] + v[:0] + bias.sum()]
    for queries, keys, values in zip(*(x.split(list(lengths)) for x in (q, k, v)), strict=True):
        positions = torch.arange(len(keys))
        scores = scale * torch.einsum("qhd,khd->hqk", queries, keys)
        scores = scores + bias[:, (positions - positions[:, None]).clamp(-reach, reach) + reach]
        weights = scores.masked_fill(~visible_pairs(len(keys), len(keys), causal, window), -torch.inf).softmax(2)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
    return torch.cat(outputs)


def check(layout, reach, causal, *, window=(None, None), scale=1.0, dtype=torch.float64, varlen=False, recompute=False):
    rank, case = dist.get_rank(), f"{layout}, {reach=}, {causal=}, {window=}, {dtype}, {varlen=}"
    bias = 2 * torch.randn(2, 2 * reach + 1, generator=torch.Generator().manual_seed(2))
    dout, *whole = (x.to(dtype).double() for x in (*random_streams(layout, layout), bias))
    rows, whole = layout.indices(rank), [x.requires_grad_() for x in whole]
    out = dense(*whole, layout.lengths, causal, window, scale)
    expected = [x[rows] for x in (out, *torch.autograd.grad(out, whole[:3], dout, retain_graph=True))]
    expected += torch.autograd.grad(out[rows], whole[3], dout[rows])

    plan = plan_attention(layout, layout, causal=causal, rank=rank, window=window, bias_reach=reach)
    plan = pickle.loads(pickle.dumps(plan)).packed(CPU, varlen=varlen)
    inputs = [x.detach()[rows].to(dtype).requires_grad_() for x in whole[:3]]
    inputs.append(whole[3].detach().to(torch.float32 if causal and dtype == torch.bfloat16 else dtype).requires_grad_())

    def attend(q, k, v, bias):
        return planned_attention(q, k, v, plan, None, scale, bias)

    out = checkpoint(attend, *inputs, use_reentrant=False) if recompute else attend(*inputs)
    results = out, *torch.autograd.grad(out, inputs, dout[rows].to(dtype))
    assert out.dtype == dtype
    for name, result, value in zip(("out", "dq", "dk", "dv", "dbias"), results, expected, strict=True):
        atol = TOLERANCE[dtype] * max([1, *value.abs().flatten().topk(min(1, value.numel())).values.tolist()])
        torch.testing.assert_close(result.double(), value, atol=atol, rtol=0, msg=f"{name} on rank {rank} of {case}")
    with torch.no_grad():
        assert torch.equal(attend(*inputs), out), case


def check_cases():
    size, draw = dist.get_world_size(), random.Random(0)
    for kind, causal in zip(KINDS, (False, True, False), strict=True):
        check(Layout([50, 1100, 1, 300], size, kind), 128, causal)
    for dtype, causal in product((torch.float32, torch.bfloat16), (False, True)):
        check(Layout([23, 1, 420], size, "balanced"), 16, causal, dtype=dtype, recompute=True)
    with mock.patch("arcring.attention.bias.STRIP_HEIGHT", 8), mock.patch("arcring.attention.bias.BATCHED_TILES", 5):
        for kind, causal, varlen in product(KINDS, (False, True), (False, True)):
            # The CPU's fused kernel takes one block at a time.
            with mock.patch.object(kernels, "candidates", (lambda *_: [PLAIN]) if varlen else kernels.candidates):
                for lengths in [], [1]:  # Some ranks hold nothing.
                    check(Layout(lengths, size, kind), 3, causal, varlen=varlen)
                for reach in 1, 2, 5, 20:
                    layout = Layout([draw.randrange(most) for most in (4, 90, 12, 40)], size, kind)
                    window = draw.choice([(None, None)] * 3 + [(0, 0), (reach, reach - 1), (30, 7)])
                    options = {"scale": draw.choice([1.0, 0.3]), "recompute": draw.random() < 0.3}
                    check(layout, reach, causal, window=window, varlen=varlen, **options)
                check(layout, 5, causal, dtype=torch.bfloat16, varlen=varlen)


@pytest.mark.parametrize("ranks", [1, 3])
def test_output_and_gradients_equal_dense_attention(ranks):
    run_ranks(check_cases, ranks)


class Tf32(TorchFunctionMode):
    """Matrix products read 10 bits of each mantissa, as on a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.__matmul__, torch.Tensor.matmul):
            args = [(x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32) for x in args]
        return function(*args, **kwargs or {})


def test_under_tf32_backward_finds_the_attention_weights_of_forward():
    """T5 does not scale its scores, so they are large. Each query's weights add up to 1."""
    layout, generator = Layout([100], 1), torch.Generator().manual_seed(0)
    q, k = (3 * torch.randn(2, 100, 1, 64, generator=generator)).bfloat16().float()
    plan, ones = plan_attention(layout, layout, causal=False, rank=0, bias_reach=128).to(CPU), torch.ones_like(q)
    with Tf32():
        out, kept = ring_forward(q, k, ones, plan, None, 1.0, bias=torch.zeros(1, 257))
        _, _, dv = ring_backward(ones, q, k, ones, out, kept, plan, None, 1.0)
    assert dv[:, 0, 0].sum().item() == pytest.approx(100, rel=2e-3)


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.storages.update(x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def run_alone(layout, device, dtype=torch.float32, causal=False, reach=128):
    """Forward and backward on rank 0, which sends nothing and takes what its buffers hold."""
    plan = plan_attention(layout, layout, causal=causal, rank=0, bias_reach=reach).to(device)
    q = torch.zeros(plan.query_count, 1, 8, dtype=dtype, device=device, requires_grad=True)
    bias = torch.zeros(1, 2 * reach + 1, device=device, requires_grad=True)
    out = RingAttention.apply(q, q, q, plan, lambda *_: lambda: None, 1.0, bias)
    dq, dbias = torch.autograd.grad(out, (q, bias), out)
    assert [(x.shape, x.dtype) for x in (out, dq, dbias)] == [(x.shape, x.dtype) for x in (q, q, bias)]
    return plan


# A reach of 1 leaves blocks of one query and very many keys.
@pytest.mark.parametrize(("device", "ranks", "reach"), [("cpu", 1, 128), ("cpu", 2, 1), ("meta", 2, 128)])
def test_peak_memory_is_linear_in_the_tokens(device, ranks, reach, monkeypatch):
    if device == "meta":
        monkeypatch.setattr(kernels, "candidates", lambda *_: [CUDA_FLASH])
    peaks = []
    for length in 1500, 6000:
        with PeakMemory() as memory:
            run_alone(Layout([length], ranks, "zigzag"), device, reach=reach)
        peaks.append(memory.peak)
    assert 0 < peaks[1] < 4.5 * peaks[0]


@pytest.mark.parametrize(("kernel", "dtype"), [(CUDA_FLASH, torch.bfloat16), (CUDA_EFFICIENT, torch.float32)])
def test_the_cuda_path_makes_few_calls_and_never_waits(kernel, dtype, monkeypatch):
    monkeypatch.setattr(kernels, "candidates", lambda *_: [kernel])
    for module in "bias", "kernels", "rows":  # As on CUDA, where it pins.
        monkeypatch.setattr(f"arcring.attention.{module}.upload", pinned_upload)
    for kind, causal in zip(KINDS, (False, True, False), strict=True):
        with GpuMode():
            gpu.__init__()
            plan = run_alone(Layout([50, 3000, 1, 300] + [90] * 20, 2, kind), "meta", dtype, causal)
        assert gpu.steps == [[]]
        assert any("attention_backward" in name for name, _ in gpu.kernels)
        assert all(len(stage.calls) <= 6 for stage in plan.device_stages)


def pinned_upload(values, device):
    return torch.from_numpy(values).pin_memory().to(device, non_blocking=True)


def test_a_bias_that_does_not_fit_the_plan_is_refused():
    layout, q, bias = Layout([4], 1), torch.zeros(4, 2, 8), torch.zeros(2, 7)
    plan_for = partial(plan_attention, layout, causal=False, rank=0)
    for keys, reach in (Layout([5], 1), 3), (layout, 0):
        with pytest.raises(ValueError, match="same lengths and a reach of at least 1"):
            plan_for(keys, bias_reach=reach)
    for reach, given in (None, bias), (3, None), (4, bias), (3, bias[:1]):
        with pytest.raises(ValueError, match="takes a position bias of shape"):
            planned_attention(q, q, q, plan_for(layout, bias_reach=reach), None, bias=given)
    with pytest.raises(ValueError, match="need the 2 heads of q"):
        planned_attention(q, q[:, :1], q[:, :1], plan_for(layout, bias_reach=3), None, bias=bias)
