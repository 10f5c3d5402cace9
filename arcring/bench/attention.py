"""`arcring bench attention`: forward and backward of attention alone, on one ring of all ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from arcring.attention import Layout, plan_layouts, ring_attention
from arcring.attention.balance import TOKEN_WORK
from arcring.attention.check import TOLERANCE
from arcring.attention.exchange import Wait
from arcring.attention.plan import Plan, plan_attention
from arcring.attention.ring import RingAttention, planned_attention
from arcring.bench import peers
from arcring.bench.link import Link, private_link
from arcring.bench.measurement import OURS, Measurement, Variant, agreement, mean, ratio, time_variants
from arcring.bench.parity import differences
from arcring.bench.reference import pad
from arcring.bench.workload import CommonOptions, Workload
from arcring.config.settings import require
from arcring.data.batches import Attend
from arcring.data.episodes import Episode
from arcring.errors import UserError

TORCH_RING = "torch's ring"
NO_EXCHANGE = "no exchange"
OURS_ALONE = "arcring on one rank"
PLAN_BATCH_SIZE = 32
LINK_SLOWDOWN = 1.5  # Of zigzag, which then waits for the link for a third of its time.
LINK_TRIES, LINK_BATCHES = 3, 8  # To find that rate.
SLOWEST_LINK, FASTEST_LINK = 10**6, 10**11  # Bits a second.


@dataclass(frozen=True)
class Options(CommonOptions):
    """Attention against one rank and against torch's own ring. The heads, batches and layout are those of training."""

    parts: tuple[Literal["causal", "window", "batches", "plan", "link"], ...] = ("causal", "window", "batches", "plan")
    """One causal sequence; a window in it; the three attentions of training batches; the balanced layout, counted from
    its plan; and those batches over a slow link between two network namespaces, which needs root."""
    tokens: int = 8192
    """Length of the causal sequence, rounded up to a multiple of twice the ranks, as torch's ring needs."""
    window: int = 512
    """How many keys before its own a query sees in the window."""
    link_mbit: float | None = None
    """Time only the balanced layout, at this rate. The default is where zigzag waits a third of its time."""
    plan_rings: tuple[int, ...] = (8, 64)
    """Ring sizes to count the plan for, on --repeats batches of 32."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "tokens", 1)
        require(self, "window", 0)
        if self.link_mbit is not None and not SLOWEST_LINK <= self.link_mbit * 1e6 <= FASTEST_LINK:
            raise UserError(f"--link-mbit is {self.link_mbit}, but must be from 1 to 100,000.")
        if not self.parts or min(self.plan_rings, default=0) < 2:
            raise UserError("--parts needs at least one part, and --plan-rings at least one size, each from 2.")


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


def measure(options: Options, workload: Workload) -> Iterator[Measurement]:
    ranks = workload.world.size
    layout = Layout([options.tokens + -options.tokens % (2 * ranks)], ranks, "zigzag")
    if "causal" in options.parts:
        rounds = [[Problem(layout, layout, True)]] * options.repeats
        yield from _compare(f"{layout.lengths[0]} causal tokens", workload, rounds[0], rounds)
    if "window" in options.parts:
        yield from _compare_window(workload, layout, options.window, options.repeats)
    if "batches" in options.parts:
        batches = workload.batches(options.repeats)
        rounds = [batch_problems(workload, episodes) for episodes in batches]
        yield from _compare("batches", workload, batch_problems(workload, workload.shorter_half(batches[0])), rounds)
    if "plan" in options.parts:
        for ring_size in options.plan_rings:
            yield from _count_plans(workload, ring_size, options.repeats)
    if "link" in options.parts:
        with private_link(workload.world) as link:
            yield from _compare_on_link(workload, link, workload.batches(options.repeats), options.link_mbit)


def _compare(
    title: str, workload: Workload, warm_up: list[Problem], rounds: list[list[Problem]]
) -> Iterator[Measurement]:
    world, single = workload.world, "flash" if has_varlen(workload) else "SDPA"
    implementations: dict[str, Implement] = {OURS: ring, single: one_rank}
    if world.device.type == "cpu" and world.size > 1:
        implementations[TORCH_RING] = torch_ring
    if world.size > 1:
        implementations[OURS_ALONE] = ring_of_one
    alone = single, OURS_ALONE
    variants = {
        name: Variant(partial(prepare_passes, workload, implement), alone=name in alone)
        for name, implement in (implementations | ({NO_EXCHANGE: no_exchange} if world.size > 1 else {})).items()
    }
    timings = time_variants(world, variants, warm_up, rounds)
    ours = timings[OURS].seconds
    yield mean(f"{title}: seconds", ours)
    yield ratio(f"{title}: efficiency against one-rank {single}", timings[single].seconds, ours, 1 / world.size)
    if world.size > 1:
        bound, ours_alone = timings[NO_EXCHANGE].seconds, timings[OURS_ALONE].seconds
        yield ratio(f"{title}: the same with {NO_EXCHANGE}", timings[single].seconds, bound, 1 / world.size)
        yield ratio(f"{title}: efficiency against {OURS_ALONE}", ours_alone, ours, 1 / world.size)
        yield ratio(f"{title}: that with {NO_EXCHANGE}", ours_alone, bound, 1 / world.size)
        yield ratio(f"{title}: speed against {NO_EXCHANGE}", bound, ours)
    if TORCH_RING in timings:
        yield ratio(f"{title}: speed against {TORCH_RING}", timings[TORCH_RING].seconds, ours)
    yield same_results(title, workload, rounds[0], [(each, name in alone) for name, each in implementations.items()])


def _compare_window(workload: Workload, layout: Layout, left: int, repeats: int) -> Iterator[Measurement]:
    """The shortest call here, so it also shows what it costs to compare the ranks' layouts."""
    problem, title = Problem(layout, layout, True, (left, 0)), f"a window of {left} in {layout.lengths[0]} tokens"
    variants: dict[str, Variant[list[Problem]]] = {
        OURS: Variant(partial(prepare_passes, workload, ring)),
        "unchecked": Variant(partial(prepare_passes, workload, unchecked_ring)),
        "causal": Variant(lambda _: prepare_passes(workload, ring, [problem._replace(window=None)])),
    }
    timings = time_variants(workload.world, variants, [problem], [[problem]] * repeats)
    ours = timings[OURS].seconds
    yield mean(f"{title}: seconds", ours)
    yield ratio(f"{title}: speed against the causal call", timings["causal"].seconds, ours)
    yield ratio(f"{title}: time against not comparing the ranks' layouts", ours, timings["unchecked"].seconds)
    yield same_results(title, workload, [problem], [(ring, False), (one_rank, True)])


def _compare_on_link(
    workload: Workload, link: Link, batches: list[list[Episode]], mbit: float | None
) -> Iterator[Measurement]:
    def prepare(kind: str, rate: float | None, episodes: list[Episode]) -> Callable[[], None]:
        link.limit(rate)
        return prepare_passes(workload, partial(ring, group=link.group), batch_problems(workload, episodes, kind))

    def seconds(rounds: list[list[Episode]], *cases: tuple[str, float | None]) -> list[list[float]]:
        variants = {f"{kind} at {rate or 'any'} bit/s": Variant(partial(prepare, kind, rate)) for kind, rate in cases}
        timings = time_variants(workload.world, variants, workload.shorter_half(batches[0]), rounds)
        return [each.seconds for each in timings.values()]

    def find_rate(few: list[list[Episode]]) -> float:
        # Start where sending takes as long as the work: a key and its value travel twice, and then their gradients.
        model, free = workload.settings.model, sum(seconds(few, ("zigzag", None))[0])
        keys = sum(sum(each.keys.lengths) for episodes in few for each in batch_problems(workload, episodes)) / 2
        rate = round(keys * 6 * model.heads * model.head_dim * workload.dtype.itemsize * 8 / free)
        for _ in range(LINK_TRIES):
            rate = max(SLOWEST_LINK, rate)
            rate = round(rate * sum(seconds(few, ("zigzag", rate))[0]) / free / LINK_SLOWDOWN)
        return max(SLOWEST_LINK, rate)

    rate = find_rate(batches[:LINK_BATCHES]) if mbit is None else mbit * 1e6
    kinds = ["balanced", "zigzag"] if mbit is None else ["balanced"]
    balanced, slow_balanced, *of_zigzag = seconds(batches, *product(kinds, (None, rate)))
    yield Measurement("link: Mbit/s each way", rate / 1e6)
    yield ratio("link: balanced's speed against its own with no limit", balanced, slow_balanced)
    if of_zigzag:
        zigzag, slow_zigzag = of_zigzag
        waiting = [slow - fast for slow, fast in zip(slow_zigzag, zigzag, strict=True)]
        yield ratio("link: share of zigzag's time that the limit adds", waiting, slow_zigzag)
        yield ratio("link: balanced's speed against zigzag's, both limited", slow_zigzag, slow_balanced)
    problems = batch_problems(workload, workload.shorter_half(batches[0]), kinds[-1])
    yield same_results("link", workload, problems, [(partial(ring, group=link.group), False), (one_rank, True)])


def _count_plans(workload: Workload, ring_size: int, count: int) -> Iterator[Measurement]:
    lengths = [sorted(workload.lengths(episodes)) for episodes in workload.batches(count, PLAN_BATCH_SIZE)]
    ours = [
        [
            ring_cost(*plan_layouts([pair[0] for pair in pairs], [pair[1] for pair in pairs], ring_size, kind))
            for kind in ("balanced", "zigzag")
        ]
        for pairs in lengths[workload.world.rank :: workload.world.size]
    ]
    balanced, zigzag = zip(*(costs for rank in workload.world.gather(ours) for costs in rank), strict=True)
    title = f"balanced, ring of {ring_size}"
    sent = ([cost.tokens_sent for cost in costs] for costs in (balanced, zigzag))
    yield ratio(f"{title}: bytes against zigzag", next(sent), next(sent))
    yield ratio(
        f"{title}: busiest rank's work against the mean",
        [cost.busiest_work for cost in balanced],
        [cost.mean_work for cost in balanced],
    )


class RingCost(NamedTuple):
    """Of the forward pass of one encoder layer and one decoder layer. Work is counted in query-key pairs."""

    tokens_sent: int  # Over all ranks. Each is one key and one value.
    busiest_work: float  # The busiest rank's, summed over the points where ranks wait for each other.
    mean_work: float

    @property
    def imbalance(self) -> float:
        return self.busiest_work / self.mean_work if self.mean_work else 1.0


def ring_cost(encoder: Layout, decoder: Layout, token_work: float = TOKEN_WORK) -> RingCost:
    """Count encoder self-attention, causal attention, cross-attention, and `token_work` for each token of each stream.

    Ranks are taken to wait after each of these five, and after every stage of an attention but the local one: the
    first sends are posted before any work, so they never wait for it.
    """
    sent = 0
    phases = []  # Each is the work of every rank between two waits.
    for queries, keys, causal in (encoder, encoder, False), (decoder, decoder, True), (decoder, encoder, False):
        plans = [plan_attention(queries, keys, causal=causal, rank=rank) for rank in range(keys.ring_size)]
        sent += sum(sum(stage.receives.values()) for plan in plans for stage in plan.stages)
        work = np.array([[sum(block.work for block in stage.blocks) for stage in plan.stages] for plan in plans])
        phases += [work[:, :2].sum(1), *work[:, 2:].T]
    for layout in encoder, decoder:
        phases.append(np.array([token_work * len(layout.indices(rank)) for rank in range(layout.ring_size)]))
    return RingCost(sent, float(np.max(phases, 1).sum()), float(np.mean(phases, 1).sum()))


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
