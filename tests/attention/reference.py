"""Dense attention by autograd, and the comparison of `ring_attention` with it."""

import torch

from arcring.attention import ring_attention


def dense_attention(q, k, v, query_lengths, key_lengths, causal):
    outputs = [(q[:0] + k[:0] + v[:0])]
    splits = q.split(list(query_lengths)), k.split(list(key_lengths)), v.split(list(key_lengths))
    for queries, keys, values in zip(*splits, strict=True):
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / q.shape[2] ** 0.5
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), values))
    return torch.cat(outputs)


def random_streams(queries, keys, heads=2, head_dim=4):
    """dout, q, k and v for the whole ring, the same on every rank."""
    generator = torch.Generator().manual_seed(1)
    counts = [sum(layout.lengths) for layout in (queries, queries, keys, keys)]
    return [torch.randn(count, heads, head_dim, dtype=torch.float64, generator=generator) for count in counts]


def with_gradients(function, dout, q, k, v):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, dout)]


def assert_exact(
    queries, keys, causal, *, rank=0, group=None, attention=ring_attention, prepare=None, atol=1e-9, **shape
):
    """Compare this rank's out, dq, dk and dv with dense float64. `prepare` changes the inputs' type or strides."""
    streams = random_streams(queries, keys, **shape)
    expected = with_gradients(lambda *x: dense_attention(*x, queries.lengths, keys.lengths, causal), *streams)
    rows = [layout.indices(rank) for layout in (queries, queries, keys, keys)]
    local = [prepare(x[index]) if prepare else x[index] for x, index in zip(streams, rows, strict=True)]
    results = with_gradients(lambda *x: attention(*x, queries, keys, causal=causal, group=group), *local)
    for name, result, value, index in zip(("out", "dq", "dk", "dv"), results, expected, rows, strict=True):
        case = f"{name} on rank {rank} of {queries} to {keys}, causal={causal}"
        assert result.dtype == local[0].dtype, case
        assert result.shape == value[index].shape, case
        assert torch.allclose(result.double(), value[index], atol=atol, rtol=0), case
