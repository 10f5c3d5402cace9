"""`arcring bench attention`: forward and backward of attention alone, on one ring of all ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from arcring.attention import Layout, plan_layouts, ring_attention
from arcring.attention.check import TOLERANCE
from arcring.bench import peers
from arcring.bench.parity import differences
from arcring.bench.reference import pad
from arcring.bench.results import Measurement, agreement, mean, ratio
from arcring.bench.ring_cost import ring_cost
from arcring.bench.timing import OURS, Variant, time_variants
from arcring.bench.workload import CommonOptions, Workload
from arcring.config.settings import require
from arcring.data.batches import Attend
from arcring.data.episodes import Episode
from arcring.errors import UserError

TORCH_RING = "torch's ring"
PLAN_BATCH_SIZE = 32


@dataclass(frozen=True)
class Options(CommonOptions):
    """Attention against one rank and against torch's own ring. The heads, batches and layout are those of training."""

    parts: tuple[Literal["causal", "batches", "plan"], ...] = ("causal", "batches", "plan")
    """One causal sequence; the three attentions of training batches; and the balanced layout, counted from its plan."""
    tokens: int = 8192
    """Length of the causal sequence, rounded up to a multiple of twice the ranks, as torch's ring needs."""
    plan_rings: tuple[int, ...] = (8, 64)
    """Ring sizes to count the plan for, on --repeats batches of 32."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "tokens", 1)
        if not self.parts or min(self.plan_rings, default=0) < 2:
            raise UserError("--parts needs at least one part, and --plan-rings at least one size, each from 2.")


class Problem(NamedTuple):
    queries: Layout
    keys: Layout
    causal: bool


class Implementation(NamedTuple):
    """One way to compute a problem on this rank."""

    attend: Attend
    arrange: Callable[[Tensor, Layout], Tensor]
    """From a whole packed (tokens, heads, size) tensor to what `attend` takes. Padding becomes zeros."""


def measure(options: Options, workload: Workload) -> Iterator[Measurement]:
    ranks = workload.world.size
    if "causal" in options.parts:
        layout = Layout([options.tokens + -options.tokens % (2 * ranks)], ranks, "zigzag")
        rounds = [[Problem(layout, layout, True)]] * options.repeats
        yield from _compare(f"{layout.lengths[0]} causal tokens", workload, rounds[0], rounds, 0.97, 1)
    if "batches" in options.parts:
        batches = workload.batches(options.repeats)
        rounds = [_problems(workload, episodes) for episodes in batches]
        efficiency = 0.95 if ranks == 1 and _has_varlen(workload) else None
        yield from _compare(
            "batches", workload, _problems(workload, workload.shorter_half(batches[0])), rounds, efficiency, 4
        )
    if "plan" in options.parts:
        for ring_size in options.plan_rings:
            yield from _count_plans(workload, ring_size, options.repeats)


def _problems(workload: Workload, episodes: list[Episode]) -> list[Problem]:
    lengths = zip(*sorted(episode.lengths(workload.settings.model) for episode in episodes), strict=True)
    encoder, decoder = plan_layouts(next(lengths), next(lengths), workload.world.size, workload.topology.layout)
    problems = [Problem(encoder, encoder, False), Problem(decoder, decoder, True), Problem(decoder, encoder, False)]
    return [problem for problem in problems if sum(problem.keys.lengths)]


def _has_varlen(workload: Workload) -> bool:
    return workload.world.device.type == "cuda" and workload.dtype != torch.float32


def _compare(
    title: str,
    workload: Workload,
    warm_up: list[Problem],
    rounds: list[list[Problem]],
    efficiency: float | None,
    speed_up: float,
) -> Iterator[Measurement]:
    world, single = workload.world, "varlen_attn" if _has_varlen(workload) else "SDPA"
    implementations = {OURS: _ours, single: _one_rank}
    if world.device.type == "cpu" and world.size > 1:
        implementations[TORCH_RING] = _torch_ring
    variants = {
        name: Variant(partial(_prepare, workload, implement), alone=name == single)
        for name, implement in implementations.items()
    }
    timings = time_variants(world, variants, warm_up, rounds)
    ours = timings[OURS].seconds
    yield mean(f"{title}: seconds", ours)
    name = f"{title}: efficiency against one-rank {single}"
    yield ratio(name, timings[single].seconds, ours, 1 / world.size, at_least=efficiency)
    if TORCH_RING in timings:
        yield ratio(f"{title}: speed against {TORCH_RING}", timings[TORCH_RING].seconds, ours, at_least=speed_up)

    # Ranks hold different rows, so the first round runs again and each variant's rows are put back in order.
    whole = {
        name: _whole_results(workload, implement, rounds[0], name == single)
        for name, implement in implementations.items()
    }
    errors = [error for name in whole for error in differences(whole[name], whole[single]).values()]
    yield agreement(world, f"{title}: largest difference in out, dq, dk and dv", errors, TOLERANCE[workload.dtype])


Implement = Callable[[Workload, Problem], Implementation]


def _prepare(workload: Workload, implement: Implement, problems: Sequence[Problem]) -> Callable[[], None]:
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


def _ours(workload: Workload, problem: Problem) -> Implementation:
    attend = partial(ring_attention, queries=problem.queries, keys=problem.keys, causal=problem.causal)
    return Implementation(attend, lambda whole, layout: whole[layout.indices(workload.world.rank)])


def _one_rank(workload: Workload, problem: Problem) -> Implementation:
    shape = problem.queries.lengths, problem.keys.lengths, problem.causal
    attend = (
        peers.torch_varlen(*shape, workload.world.device) if _has_varlen(workload) else peers.sdpa_by_sequence(*shape)
    )
    return Implementation(attend, lambda whole, _: whole)


def _torch_ring(workload: Workload, problem: Problem) -> Implementation:
    ring = peers.whole_world("contiguous")

    def padded(whole: Tensor, layout: Layout) -> Tensor:
        return pad(whole.split(list(layout.lengths)), 2 * ring.ring_size)

    def arrange(whole: Tensor, layout: Layout) -> Tensor:
        rows = padded(whole, layout)
        return rows[:, peers.own_places(rows.shape[1], ring, problem.causal)].transpose(1, 2).contiguous()

    masks = None
    if not problem.causal:
        bias = (1 - padded(torch.ones(sum(problem.keys.lengths), dtype=workload.dtype), problem.keys)) * peers.MASKED
        masks = [bias.chunk(ring.ring_size, 1)[source][:, None, None] for source in peers.hop_sources(ring)]
    return Implementation(lambda q, k, v: peers.TorchRing.apply(q, k, v, peers.CPU_FUSED, masks, ring.group), arrange)


def _count_plans(workload: Workload, ring_size: int, count: int) -> Iterator[Measurement]:
    lengths = [
        sorted(episode.lengths(workload.settings.model) for episode in episodes)
        for episodes in workload.batches(count, PLAN_BATCH_SIZE)
    ]
    ours = [
        [
            ring_cost(*plan_layouts([pair[0] for pair in pairs], [pair[1] for pair in pairs], ring_size, kind))
            for kind in ("balanced", "zigzag")
        ]
        for pairs in lengths[workload.world.rank :: workload.world.size]
    ]
    balanced, zigzag = zip(*(costs for rank in workload.world.gather(ours) for costs in rank), strict=True)
    title, has_target = f"balanced, ring of {ring_size}", ring_size == 8
    sent = ([cost.tokens_sent for cost in costs] for costs in (balanced, zigzag))
    yield ratio(f"{title}: bytes against zigzag", next(sent), next(sent), at_most=0.5 if has_target else None)
    yield ratio(
        f"{title}: busiest rank's work against the mean",
        [cost.busiest_work for cost in balanced],
        [cost.mean_work for cost in balanced],
        at_most=1.15 if has_target else None,
    )
