"""Dense attention by autograd, and the comparison of `ring_attention` with it."""

import torch

from arcring.attention import ring_attention


def visible_pairs(queries, keys, causal=False, window=None):
    """The (queries, keys) mask of one sequence, as the manual defines it."""
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    left, right = (torch.inf if side is None else side for side in window or (None, None))
    return (-left <= ahead) & (ahead <= (0 if causal else right))


def dense_attention(q, k, v, query_lengths, key_lengths, causal, scale=None, window=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    outputs = [(q[:0] + k[:0] + v[:0])]
    splits = q.split(list(query_lengths)), k.split(list(key_lengths)), v.split(list(key_lengths))
    for queries, keys, values in zip(*splits, strict=True):
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * (q.shape[2] ** -0.5 if scale is None else scale)
        visible = visible_pairs(len(queries), len(keys), causal, window)
        weights = scores.masked_fill(~visible, -1e300).softmax(2) * visible
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
    return torch.cat(outputs)


def random_streams(queries, keys, heads=2, head_dim=4, key_heads=None):
    """dout, q, k and v for the whole ring, the same on every rank."""
    generator = torch.Generator().manual_seed(1)
    shapes = [(sum(queries.lengths), heads)] * 2 + [(sum(keys.lengths), key_heads or heads)] * 2
    return [torch.randn(*shape, head_dim, dtype=torch.float64, generator=generator) for shape in shapes]


def with_gradients(function, dout, q, k, v):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, dout)]


def assert_exact(
    queries, keys, causal, *, rank=0, group=None, attention=ring_attention, prepare=None, atol=1e-9, **shape
):
    """Compare this rank's out, dq, dk and dv with dense float64. `prepare` changes the inputs' type or strides."""
    options = {name: shape.pop(name) for name in ("scale", "window") if name in shape}
    streams = random_streams(queries, keys, **shape)
    expected = with_gradients(
        lambda *x: dense_attention(*x, queries.lengths, keys.lengths, causal, **options), *streams
    )
    rows = [layout.indices(rank) for layout in (queries, queries, keys, keys)]
    local = [prepare(x[index]) if prepare else x[index] for x, index in zip(streams, rows, strict=True)]
    results = with_gradients(lambda *x: attention(*x, queries, keys, causal=causal, group=group, **options), *local)
    for name, result, value, index in zip(("out", "dq", "dk", "dv"), results, expected, rows, strict=True):
        case = f"{name} on rank {rank} of {queries} to {keys}, causal={causal}, {options}"
        assert result.dtype == local[0].dtype, case
        assert result.shape == value[index].shape, case
        assert torch.allclose(result.double(), value[index], atol=atol, rtol=0), case
