"""The ways to compute an attention that `bench attention` times, and the check that they agree."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from arcring.attention import Layout, plan_layouts, ring_attention
from arcring.attention.check import TOLERANCE
from arcring.attention.exchange import Wait
from arcring.attention.plan import Plan, plan_attention
from arcring.attention.ring import RingAttention, planned_attention
from arcring.bench import peers
from arcring.bench.parity import differences
from arcring.bench.reference import pad
from arcring.bench.results import Measurement, agreement
from arcring.bench.workload import Workload
from arcring.data.batches import Attend
from arcring.data.episodes import Episode


class Problem(NamedTuple):
    queries: Layout
    keys: Layout
    causal: bool
    window: tuple[int, int] | None = None


class Implementation(NamedTuple):
    """One way to compute a problem on this rank."""

    attend: Attend
    arrange: Callable[[Tensor, Layout], Tensor]
    """From a whole packed (tokens, heads, size) tensor to what `attend` takes. Padding becomes zeros."""


Implement = Callable[[Workload, Problem], Implementation]


def batch_problems(workload: Workload, episodes: list[Episode], kind: str | None = None) -> list[Problem]:
    lengths = zip(*sorted(workload.lengths(episodes)), strict=True)
    encoder, decoder = plan_layouts(next(lengths), next(lengths), workload.world.size, kind or workload.topology.layout)
    problems = [Problem(encoder, encoder, False), Problem(decoder, decoder, True), Problem(decoder, encoder, False)]
    return [problem for problem in problems if sum(problem.keys.lengths)]


def has_varlen(workload: Workload) -> bool:
    return workload.world.device.type == "cuda" and workload.dtype != torch.float32


def same_results(
    title: str, workload: Workload, problems: Sequence[Problem], ways: Sequence[tuple[Implement, bool]]
) -> Measurement:
    """Run each way again, on rank 0 alone if it is marked so, and compare their rows in the stream's order."""
    first, *others = (_whole_results(workload, implement, problems, alone) for implement, alone in ways)
    errors = [error for whole in others for error in differences(whole, first).values()]
    name = f"{title}: largest difference in out, dq, dk and dv"
    return agreement(workload.world, name, errors, TOLERANCE[workload.dtype])


def prepare_passes(workload: Workload, implement: Implement, problems: Sequence[Problem]) -> Callable[[], None]:
    passes = [_one_pass(workload, implement(workload, problem), problem) for problem in problems]

    def work() -> None:
        for run in passes:
            run()

    if workload.world.device.type == "cuda":
        work()  # Training plans once for all layers, and its allocator already holds blocks of these sizes.
    return work


def _one_pass(workload: Workload, implementation: Implementation, problem: Problem) -> Callable[[], Sequence[Tensor]]:
    """A function that returns this rank's out, dq, dk and dv."""
    model, device = workload.settings.model, workload.world.device
    generator = torch.Generator(device).manual_seed(0)  # The host would take seconds to draw a GPU's batch.

    def draw(layout: Layout) -> Tensor:
        whole = torch.randn(sum(layout.lengths), model.heads, model.head_dim, generator=generator, device=device)
        return implementation.arrange(whole, layout).to(workload.dtype)

    dout, *inputs = map(draw, (problem.queries, problem.queries, problem.keys, problem.keys))
    inputs = [each.requires_grad_() for each in inputs]

    def run() -> Sequence[Tensor]:
        out = implementation.attend(*inputs)
        return out.detach(), *torch.autograd.grad(out, inputs, dout)

    return run


def _whole_results(
    workload: Workload, implement: Implement, problems: Sequence[Problem], alone: bool
) -> dict[str, Tensor]:
    results = {}
    for number, problem in enumerate(problems):
        implementation, layouts = (
            implement(workload, problem),
            (problem.queries, problem.queries, problem.keys, problem.keys),
        )
        takes_part = workload.world.is_main or not alone
        parts = _one_pass(workload, implementation, problem)() if takes_part else ()
        for kind, layout in enumerate(layouts):
            tokens, model = sum(layout.lengths), workload.settings.model
            whole = torch.zeros((1 + tokens) * model.heads, model.head_dim)  # Padding lands in the first token.
            if takes_part:
                rows = implementation.arrange(
                    torch.arange(model.heads, len(whole)).view(tokens, model.heads, 1), layout
                )
                whole[rows.flatten()] = parts[kind].float().cpu().flatten(0, -2)
            torch.distributed.all_reduce(whole, group=workload.world.control)
            results[f"{number}.{kind}"] = whole[model.heads :]
    return results


def ring(workload: Workload, problem: Problem, group: ProcessGroup | None = None) -> Implementation:
    attend = partial(ring_attention, **problem._asdict(), group=group)
    return Implementation(attend, lambda whole, layout: layout.shard(whole, workload.world.rank))


def ring_of_one(workload: Workload, problem: Problem) -> Implementation:
    whole = problem._replace(queries=Layout(problem.queries.lengths, 1), keys=Layout(problem.keys.lengths, 1))
    return Implementation(partial(ring_attention, **whole._asdict()), lambda whole, _: whole)


def _plan(workload: Workload, problem: Problem) -> Plan:
    queries, keys, causal, window = problem
    plan = plan_attention(queries, keys, causal=causal, rank=workload.world.rank, window=window or (None, None))
    return plan.to(workload.world.device)


def unchecked_ring(workload: Workload, problem: Problem) -> Implementation:
    return ring(workload, problem)._replace(
        attend=partial(planned_attention, plan=_plan(workload, problem), group=None)
    )


def no_exchange(workload: Workload, problem: Problem) -> Implementation:
    """The same kernel calls on zeros in place of the other ranks' keys: what the hardware allows two busy ranks."""

    def post(_sends: dict[int, Tensor], receives: dict[int, Tensor]) -> Wait:
        for buffer in receives.values():
            buffer.zero_()
        return lambda: None

    plan = _plan(workload, problem)
    return ring(workload, problem)._replace(attend=lambda q, k, v: RingAttention.apply(q, k, v, plan, post, None))


def one_rank(workload: Workload, problem: Problem) -> Implementation:
    if problem.window is not None:
        attend = peers.sdpa_in_window(problem.keys.lengths[0], problem.window[0], workload.world.device)
        return Implementation(attend, lambda whole, _: whole)
    shape = problem.queries.lengths, problem.keys.lengths, problem.causal
    attend = (
        peers.torch_varlen(*shape, workload.world.device) if has_varlen(workload) else peers.sdpa_by_sequence(*shape)
    )
    return Implementation(attend, lambda whole, _: whole)


def torch_ring(workload: Workload, problem: Problem) -> Implementation:
    topology = peers.whole_world("contiguous")

    def padded(whole: Tensor, layout: Layout) -> Tensor:
        return pad(whole.split(list(layout.lengths)), 2 * topology.ring_size)

    def arrange(whole: Tensor, layout: Layout) -> Tensor:
        rows = padded(whole, layout)
        return rows[:, peers.own_places(rows.shape[1], topology, problem.causal)].transpose(1, 2).contiguous()

    masks = None
    if not problem.causal:
        bias = (1 - padded(torch.ones(sum(problem.keys.lengths), dtype=workload.dtype), problem.keys)) * peers.MASKED
        masks = [bias.chunk(topology.ring_size, 1)[source][:, None, None] for source in peers.hop_sources(topology)]
    return Implementation(
        lambda q, k, v: peers.TorchRing.apply(q, k, v, peers.CPU_FUSED, masks, topology.group), arrange
    )
