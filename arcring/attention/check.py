"""Compare the kernels, and a whole ring run in one process, with dense float64 attention."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from queue import SimpleQueue

import torch
from torch import Tensor

from arcring.attention.blocks import MaskBlock, Window
from arcring.attention.exchange import Wait
from arcring.attention.kernels import PLAIN, Kernel, Segments, candidates
from arcring.attention.layout import Layout, plan_layouts
from arcring.attention.plan import Plan, plan_attention
from arcring.attention.ring import ring_backward, ring_forward

log = logging.getLogger(__name__)

# The largest error that rounding explains, for inputs drawn from the standard normal distribution.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def check_kernels(device: torch.device | str, dtype: torch.dtype, head_dim: int) -> str:
    """Drop, with a warning, the fused kernels that fail on such tensors, and name the one that will be used."""
    return _first_correct_kernel(torch.empty(0, device=device).device, dtype, head_dim).name


@cache
def _first_correct_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> Kernel:
    kernels = candidates(device, dtype, head_dim)
    while kernels[0] is not PLAIN:
        try:
            error = _kernel_error(kernels[0], device, dtype, head_dim)
            if error <= TOLERANCE[dtype]:
                break
            fault = f"it differs from dense attention by {error:.2g}"
        except (RuntimeError, ImportError, TypeError, ValueError, AttributeError, IndexError) as failure:
            fault = f"{type(failure).__name__}: {failure}"
        log.warning(
            "The %s attention kernel of torch %s fails for %s heads of size %d on %s (%s). Using the slower %s kernel.",
            *(kernels[0].name, torch.__version__, dtype, head_dim, device, fault, kernels[1].name),
        )
        del kernels[0]
    return kernels[0]


@torch.no_grad()
def _kernel_error(kernel: Kernel, device: torch.device, dtype: torch.dtype, head_dim: int) -> float:
    errors = []
    for causal, key_heads in (False, 4), (False, 2), (True, 2):
        heights = [37] if device.type == "cpu" else [37, 1, 150]  # The CPU kernel takes one block.
        widths = heights if causal else [45, 9, 33][: len(heights)]
        segments = Segments([MaskBlock((0, h), (0, w), causal) for h, w in zip(heights, widths, strict=True)], device)
        inputs = _random_inputs(sum(heights), sum(widths), 4, key_heads, head_dim, dtype)
        scale = 0.8 * head_dim**-0.5
        *expected, expected_lse = _dense(inputs, heights, widths, (None, 0 if causal else None), scale)
        dout, q, k, v = (x.to(device) for x in inputs)
        out, lse = kernel.forward(q, k, v, segments, scale)
        grads = kernel.backward(dout, q, k, v, out, lse, segments, scale)
        errors.append(_largest_error([out, *grads, lse], [*expected, expected_lse]))
    return max(errors)


def ring_error(
    device: torch.device | str,
    dtype: torch.dtype,
    *,
    ring_size: int = 4,
    kind: str = "zigzag",
    heads: int = 4,
    head_dim: int = 32,
    encoder_lengths: Sequence[int] = (37, 1, 300, 0, 130),
    decoder_lengths: Sequence[int] = (5, 2, 200, 3, 0),
) -> float:
    """The largest error of out, dq, dk and dv, over self-, causal, cross- and windowed attention.

    Compare it with `TOLERANCE`. Every rank's sends and kernel calls run in this process, on one device.
    """
    encoder, decoder = plan_layouts(encoder_lengths, decoder_lengths, ring_size, kind)
    errors = []
    for queries, keys, window, key_heads in (
        (encoder, encoder, (None, None), heads),
        (decoder, decoder, (None, 0), heads),
        (decoder, encoder, (None, None), heads),
        (decoder, encoder, (40, 3), 1),
    ):
        plans = [
            plan_attention(queries, keys, causal=False, rank=n, window=window).to(device) for n in range(ring_size)
        ]
        errors.append(plans_error(plans, queries, keys, window, dtype, (heads, key_heads, head_dim)))
    return max(errors)


def plans_error(
    plans: Sequence[Plan],
    queries: Layout,
    keys: Layout,
    window: Window,
    dtype: torch.dtype,
    shape: tuple[int, int, int],
    scale: float | None = None,
) -> float:
    """Run each rank's plan in a thread, with queues in place of the network.

    `shape` is (heads, key heads, head_dim).
    """
    inputs = _random_inputs(sum(queries.lengths), sum(keys.lengths), *shape, dtype)
    expected = _dense(inputs, queries.lengths, keys.lengths, window, scale or shape[2] ** -0.5)[:4]
    queues: dict[tuple[int, int], SimpleQueue[Tensor | Exception]]
    queues = {(sender, receiver): SimpleQueue() for sender, receiver in product(range(len(plans)), repeat=2)}

    def run(plan: Plan) -> float:
        def post(sends: dict[int, Tensor], receives: dict[int, Tensor]) -> Wait:
            for peer, tensor in sends.items():
                queues[plan.rank, peer].put(tensor)

            def wait() -> None:
                for peer, tensor in receives.items():
                    if isinstance(message := queues[peer, plan.rank].get(timeout=120), Exception):
                        raise message
                    tensor.copy_(message)

            return wait

        rows = [queries.indices(plan.rank)] * 2 + [keys.indices(plan.rank)] * 2
        try:
            dout, q, k, v = (x[index].to(plan.device) for x, index in zip(inputs, rows, strict=True))
            out, kept = ring_forward(q, k, v, plan, post, scale)
            grads = ring_backward(dout, q, k, v, out, kept, plan, post, scale)
        except Exception as failure:
            for peer in range(len(plans)):
                queues[plan.rank, peer].put(failure)
            raise
        return _largest_error([out, *grads], [x[index] for x, index in zip(expected, rows, strict=True)])

    with ThreadPoolExecutor(len(plans)) as pool:
        return max(pool.map(run, plans))


def _random_inputs(
    queries: int, keys: int, heads: int, key_heads: int, head_dim: int, dtype: torch.dtype
) -> list[Tensor]:
    """dout, q, k and v. The caller's random state is left alone."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(queries, heads, head_dim)] * 2 + [(keys, key_heads, head_dim)] * 2
    return [torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu").to(dtype) for shape in shapes]


def _dense(
    inputs: list[Tensor], heights: Sequence[int], widths: Sequence[int], window: Window, scale: float
) -> list[Tensor]:
    """out, dq, dk, dv and lse. Autograd is not used, since the caller may be recording or have turned it off."""
    dout, q, k, v = (x.double().transpose(0, 1) for x in inputs)
    key_heads = len(k)
    k, v = (x.repeat_interleave(len(q) // key_heads, 0) for x in (k, v))
    out, dq, dk, dv, lse = map(torch.zeros_like, (q, q, k, v, q[..., 0]))
    top = left = 0
    for height, width in zip(heights, widths, strict=True):
        rows, columns = slice(top, top + height), slice(left, left + width)
        top, left = rows.stop, columns.stop
        scores = scale * q[:, rows] @ k[:, columns].mT
        if window[0] is not None:
            scores += torch.full_like(scores, -torch.inf).tril(width - height - window[0] - 1)
        if window[1] is not None:
            scores += torch.full_like(scores, -torch.inf).triu(width - height + window[1] + 1)
        weights, dweights = scores.softmax(2).nan_to_num(0), dout[:, rows] @ v[:, columns].mT
        dscores = scale * weights * (dweights - (weights * dweights).sum(2, keepdim=True))
        out[:, rows], lse[:, rows] = weights @ v[:, columns], scores.logsumexp(2)
        dq[:, rows], dk[:, columns] = dscores @ k[:, columns], dscores.mT @ q[:, rows]
        dv[:, columns] = weights.mT @ dout[:, rows]
    dk, dv = (x.unflatten(0, (key_heads, -1)).sum(1) for x in (dk, dv))
    return [x.transpose(0, 1) for x in (out, dq, dk, dv, lse)]


def _largest_error(results: list[Tensor], expected: list[Tensor]) -> float:
    """Infinite if a shape is wrong or a result is NaN."""
    if any(result.shape != value.shape for result, value in zip(results, expected, strict=True)):
        return torch.inf
    errors = [(result.cpu().double() - value).abs() for result, value in zip(results, expected, strict=True)]
    return max((error.nan_to_num(torch.inf, torch.inf).max().item() for error in errors if error.numel()), default=0.0)
