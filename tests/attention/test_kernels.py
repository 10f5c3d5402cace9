"""The CUDA path without a GPU, and the start-up check."""

import pytest
import torch
from hypothesis import given, settings
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

from arcring.attention import Layout, check, kernels, plan_layouts
from arcring.attention.check import TOLERANCE, check_kernels, plans_error, ring_error
from arcring.attention.kernels import CPU_FLASH, CUDA_EFFICIENT, CUDA_FLASH, PLAIN
from arcring.attention.layout import KINDS
from arcring.attention.plan import plan_attention
from arcring.attention.ring import planned_attention, ring_backward, ring_forward
from arcring.bench.peers import torch_varlen
from tests.attention.reference import assert_exact
from tests.attention.test_plan import CAUSAL, FULL, all_plans, attentions

CPU = torch.device("cpu")


def stand_in_scores(q, k, v, query_offsets, key_offsets, max_queries, max_keys, causal, scale):
    """(heads, queries, keys), after the checks that the CUDA kernels make or rely on."""
    for x in q, k, v:
        assert x.stride(2) == 1 and not any(n % 8 for n in (x.shape[2], *x.stride()[:2], x.storage_offset()))
    for x, offsets, longest in (q, query_offsets, max_queries), (k, key_offsets, max_keys):
        assert offsets.dtype == torch.int32 and (offsets[0], offsets[-1]) == (0, len(x))
        assert offsets.diff().min() > 0 and offsets.diff().max() == longest
    visible = torch.repeat_interleave(query_offsets.diff())[:, None] == torch.repeat_interleave(key_offsets.diff())
    if causal:
        assert torch.equal(query_offsets, key_offsets)
        visible = visible.tril()
    return (scale * torch.einsum("qhd,khd->hqk", q, k)).masked_fill(~visible, -torch.inf)


def flash_forward(q, k, v, query_offsets, key_offsets, max_queries, max_keys, dropout, causal, debug, *, scale=None):
    assert not dropout and not debug
    scale = scale or q.shape[2] ** -0.5
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) if x.shape[1] < q.shape[1] else x for x in (k, v))
    scores = stand_in_scores(q, k, v, query_offsets, key_offsets, max_queries, max_keys, causal, scale)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v).contiguous(), scores.logsumexp(2), *torch.empty(3, 0)


def flash_backward(dout, q, k, v, out, lse, *arguments, scale=None):
    scale = scale or q.shape[2] ** -0.5
    *offsets, dropout, causal, _, _ = arguments
    assert not dropout and lse.is_contiguous() and lse.shape == (q.shape[1], len(q))
    key_heads = k.shape[1]
    k, v = (x.repeat_interleave(q.shape[1] // key_heads, 1) if key_heads < q.shape[1] else x for x in (k, v))
    weights = (stand_in_scores(q, k, v, *offsets, causal, scale) - lse[..., None]).exp()
    dscores = scale * weights * (torch.einsum("qhd,khd->hqk", dout, v) - (dout * out).sum(2).T[..., None])
    dq = torch.einsum("hqk,khd->qhd", dscores, k)
    dk, dv = torch.einsum("hqk,qhd->khd", dscores, q), torch.einsum("hqk,qhd->khd", weights, dout)
    return dq, *(x.unflatten(1, (key_heads, -1)).sum(2) for x in (dk, dv))


def pad_lse(lse, query_offsets, max_queries):
    parts = lse.split(query_offsets.diff().tolist(), 1)
    return torch.stack([pad(part, (0, -(-max_queries // 32) * 32 - part.shape[1]), value=torch.inf) for part in parts])


def efficient_forward(q, k, v, bias, *arguments, scale):
    *offsets, dropout, mask_type, wants_lse = arguments
    assert bias is None and wants_lse and len(q) == 1 and q.shape[2] == k.shape[2]
    out, lse, *_ = flash_forward(q[0], k[0], v[0], *offsets, dropout, mask_type, False, scale=scale)
    return out[None], pad_lse(lse, offsets[0], offsets[2]), *torch.empty(2, 0), *offsets[2:]


def efficient_backward(dout, q, k, v, bias, out, *arguments, scale):
    *offsets, padded, dropout, _, _, mask_type, bias_gradient = arguments
    lse = torch.cat([part[:, :size] for part, size in zip(padded, offsets[0].diff(), strict=True)], 1)
    assert bias is None and not bias_gradient and out.is_contiguous() and padded.is_contiguous()
    assert q.shape[2] == k.shape[2]  # This kernel has no grouped heads.
    assert torch.equal(padded, pad_lse(lse, offsets[0], offsets[2]))
    tensors = (x[0] for x in (dout, q, k, v, out))
    grads = flash_backward(*tensors, lse, *offsets, dropout, mask_type, None, None, scale=scale)
    return *(grad[None] for grad in grads), torch.empty(0)


@pytest.fixture(scope="module")
def stand_ins():
    """Give the CUDA operators CPU bodies. Calls still pass through torch's own signatures."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        library.impl("_efficient_attention_forward", efficient_forward, "CPU")
        library.impl("_efficient_attention_backward", efficient_backward, "CPU")
        yield


@pytest.fixture(params=[CUDA_FLASH, CUDA_EFFICIENT, PLAIN], ids=lambda kernel: kernel.name)
def kernel(request, monkeypatch, stand_ins):
    monkeypatch.setattr(kernels, "candidates", lambda *_: [request.param])
    monkeypatch.setattr(kernels, "CHUNK_SCORES", 200)
    monkeypatch.setattr(kernels, "SPARE_ROWS", 0)
    return request.param


@pytest.mark.parametrize("shape", [(2, 2, 8), (4, 2, 5)])
@settings(max_examples=30)
@given(attentions())
def test_variable_length_calls_are_exact(kernel, shape, attention):
    plans = [plan.packed(CPU, varlen=True) for plan in all_plans(*attention)]
    assert plans_error(plans, *attention, torch.float64, shape, 0.3) < 1e-9


def test_misaligned_views_are_copied_for_the_cuda_kernels(kernel):
    layout = Layout([9, 40], 1)
    assert_exact(layout, layout, False, head_dim=8, prepare=lambda x: pad(x, (1, 2))[..., 1:9], attention=varlen)


def varlen(q, k, v, queries, keys, causal, group):
    return planned_attention(
        q, k, v, plan_attention(queries, keys, causal=causal, rank=0).packed(CPU, varlen=True), group
    )


class RepairedMeta(TorchDispatchMode):
    """torch's meta function for this operator lacks the `out` argument of the operator's signature."""

    def __init__(self):
        super().__init__()
        self.workspace_rows = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._efficient_attention_backward.default:
            self.workspace_rows.append((len(args[6]) - 1) * args[8])  # Every block counts as the highest.
            return *map(torch.empty_like, args[1:4]), torch.empty(())
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.bfloat16, 64), (torch.float16, 20), (torch.float32, 32)])
def test_the_cuda_path_runs_on_meta_tensors_so_it_never_reads_the_device(kind, dtype, head_dim, monkeypatch):
    monkeypatch.setattr(kernels, "candidates", lambda *_: [CUDA_EFFICIENT if dtype == torch.float32 else CUDA_FLASH])
    encoder, decoder = plan_layouts([37, 1, 900], [5, 2, 300], 3, kind)
    for keys, window, key_heads, calls in (decoder, CAUSAL, 4, 1), (encoder, FULL, 4, 1), (encoder, (50, 0), 2, 3):
        plan = plan_attention(decoder, keys, causal=False, rank=1, window=window).to("meta")
        shapes = (plan.query_count, 4, head_dim), (plan.key_count, key_heads, head_dim)
        q, k = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
        out, kept = ring_forward(q, k, k, plan, lambda *_: lambda: None)
        with RepairedMeta():
            results = out, *ring_backward(out, q, k, k, out, kept, plan, lambda *_: lambda: None)
        assert [(x.shape, x.dtype) for x in results] == [(x.shape, dtype) for x in (q, q, k, k)]
        assert kept[0].dtype == torch.float32
        assert all(len(stage.calls) <= calls for stage in plan.device_stages)


@pytest.mark.parametrize(("lengths", "calls"), [([50] * 50 + [16000] + [60] * 50, 2), ([900, 30, 500] * 4, 1)])
def test_the_efficient_kernels_workspace_is_linear_in_the_tokens(lengths, calls, monkeypatch):
    monkeypatch.setattr(kernels, "candidates", lambda *_: [CUDA_EFFICIENT])
    layout, q = Layout(lengths, 1), torch.empty(sum(lengths), 8, 256, device="meta")
    plan = plan_attention(layout, layout, causal=True, rank=0).to("meta")
    out, kept = ring_forward(q, q, q, plan, None)
    with RepairedMeta() as mode:
        ring_backward(out, q, q, q, out, kept, plan, None)
    assert len(mode.workspace_rows) == calls
    assert max(mode.workspace_rows) <= 2 * len(q) + kernels.SPARE_ROWS


def test_the_efficient_kernel_is_exact_on_groups_of_like_length(stand_ins, monkeypatch):
    monkeypatch.setattr(kernels, "candidates", lambda *_: [CUDA_EFFICIENT])
    monkeypatch.setattr(kernels, "SPARE_ROWS", 0)
    queries, keys = Layout([2, 1, 90, 3, 20, 1, 2], 1), Layout([9, 30, 4, 1, 20, 7, 2], 1)
    (stage,) = plan_attention(queries, keys, causal=False, rank=0).packed(CPU, varlen=True).device_stages
    assert len(stage.calls[0].segments.by_length) > 1
    assert_exact(queries, keys, False, heads=4, key_heads=2, attention=varlen)


def test_the_benchmarks_baseline_is_flash_forward_and_backward(stand_ins):
    layout = Layout([9, 40], 1)

    def baseline(q, k, v, queries, keys, causal, group):
        return torch_varlen(queries.lengths, keys.lengths, causal, CPU)(q, k, v)

    for causal in False, True:
        assert_exact(layout, layout, causal, head_dim=8, attention=baseline)


def test_whole_streams_are_not_gathered():
    layout = Layout([37, 8, 900], 3, "zigzag")
    for stage in plan_attention(layout, layout, causal=False, rank=1).to("meta").device_stages:
        (call,) = stage.calls
        assert all(rows.index is None for rows in (call.queries, call.keys, stage.order, *stage.sends.values()))


@pytest.mark.parametrize(
    ("dtype", "head_dim", "capability", "best"),
    [
        (torch.bfloat16, 64, (9, 0), CUDA_FLASH),
        (torch.bfloat16, 200, (9, 0), CUDA_FLASH),
        (torch.bfloat16, 256, (8, 9), CUDA_FLASH),
        (torch.bfloat16, 192, (8, 6), CUDA_FLASH),
        (torch.bfloat16, 200, (8, 6), CUDA_EFFICIENT),
        (torch.bfloat16, 224, (12, 0), CUDA_EFFICIENT),
        (torch.float16, 64, (7, 5), CUDA_EFFICIENT),
        (torch.bfloat16, 320, (9, 0), CUDA_EFFICIENT),
        (torch.float32, 64, (9, 0), CUDA_EFFICIENT),
        (torch.float64, 64, (9, 0), PLAIN),
    ],
)
def test_each_gpu_gets_a_kernel_that_it_can_run(dtype, head_dim, capability, best, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert kernels.candidates.__wrapped__(torch.device("cuda", 0), dtype, head_dim)[0] is best


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_the_cpu_kernel_passes_its_check_and_leaves_the_random_state_alone(dtype, caplog):
    state = torch.get_rng_state()
    assert check_kernels("cpu", dtype, 12) == CPU_FLASH.name
    assert torch.equal(torch.get_rng_state(), state)
    assert not caplog.records


def other_lse(*arguments):
    out, lse = PLAIN.forward(*arguments)
    return out, lse / 0.693


@pytest.mark.parametrize(
    "fault",
    [
        {"forward": other_lse},
        {"forward": lambda *x: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x[0])},
        {"backward": lambda *x: PLAIN.backward(*x)[::-1]},
        {"backward": lambda *x: [grad * torch.nan for grad in PLAIN.backward(*x)]},
    ],
    ids=["lse in another base", "changed signature", "swapped gradients", "NaN"],
)
def test_a_faulty_kernel_is_reported_and_replaced(fault, monkeypatch, caplog):
    choices = [CPU_FLASH._replace(**fault), PLAIN]
    for module in check, kernels:
        monkeypatch.setattr(module, "candidates", lambda *_: choices)
    monkeypatch.setattr(check, "_first_correct_kernel", check._first_correct_kernel.__wrapped__)
    assert check_kernels("cpu", torch.float64, 4) == PLAIN.name
    assert "Using the slower plain torch kernel" in caplog.text
    layout = Layout([300], 1)
    assert_exact(layout, layout, False)


def test_the_ring_check_sees_a_wrong_kernel_and_passes_on_a_failure(monkeypatch):
    shape = {"ring_size": 2, "heads": 1, "head_dim": 4}
    monkeypatch.setattr(kernels, "candidates", lambda *_: [PLAIN._replace(forward=other_lse)])
    assert ring_error("cpu", torch.float64, **shape) > 0.01
    monkeypatch.setattr(kernels, "candidates", lambda *_: [PLAIN._replace(forward=lambda *_: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        ring_error("cpu", torch.float64, **shape)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_dim", [20, 64])
def test_the_cuda_kernels_are_exact(dtype, head_dim):
    assert check_kernels("cuda", dtype, head_dim) != PLAIN.name
    assert all(ring_error("cuda", dtype, kind=kind, head_dim=head_dim) < TOLERANCE[dtype] for kind in KINDS)
