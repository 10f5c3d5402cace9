"""`arcring bench attention`: forward and backward of attention alone, on one ring of all ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Literal

from arcring.attention import Layout, plan_layouts
from arcring.bench.attention_variants import (
    Implement,
    Problem,
    batch_problems,
    has_varlen,
    no_exchange,
    one_rank,
    prepare_passes,
    ring,
    ring_of_one,
    same_results,
    torch_ring,
    unchecked_ring,
)
from arcring.bench.link import Link, private_link
from arcring.bench.results import Measurement, mean, ratio
from arcring.bench.ring_cost import ring_cost
from arcring.bench.timing import OURS, Variant, time_variants
from arcring.bench.workload import CommonOptions, Workload
from arcring.config.settings import require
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


def measure(options: Options, workload: Workload) -> Iterator[Measurement]:
    ranks = workload.world.size
    layout = Layout([options.tokens + -options.tokens % (2 * ranks)], ranks, "zigzag")
    if "causal" in options.parts:
        rounds = [[Problem(layout, layout, True)]] * options.repeats
        yield from _compare(f"{layout.lengths[0]} causal tokens", workload, rounds[0], rounds, 0.97, 1)
    if "window" in options.parts:
        yield from _compare_window(workload, layout, options.window, options.repeats)
    if "batches" in options.parts:
        batches = workload.batches(options.repeats)
        rounds = [batch_problems(workload, episodes) for episodes in batches]
        efficiency = 0.95 if ranks == 1 and has_varlen(workload) else None
        yield from _compare(
            "batches", workload, batch_problems(workload, workload.shorter_half(batches[0])), rounds, efficiency, 4
        )
    if "plan" in options.parts:
        for ring_size in options.plan_rings:
            yield from _count_plans(workload, ring_size, options.repeats)
    if "link" in options.parts:
        with private_link(workload.world) as link:
            yield from _compare_on_link(workload, link, workload.batches(options.repeats), options.link_mbit)


def _compare(
    title: str,
    workload: Workload,
    warm_up: list[Problem],
    rounds: list[list[Problem]],
    efficiency: float | None,
    speed_up: float,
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
    name = f"{title}: efficiency against one-rank {single}"
    yield ratio(name, timings[single].seconds, ours, 1 / world.size, at_least=efficiency)
    if world.size > 1:
        bound, ours_alone = timings[NO_EXCHANGE].seconds, timings[OURS_ALONE].seconds
        yield ratio(f"{title}: the same with {NO_EXCHANGE}", timings[single].seconds, bound, 1 / world.size)
        yield ratio(f"{title}: efficiency against {OURS_ALONE}", ours_alone, ours, 1 / world.size)
        yield ratio(f"{title}: that with {NO_EXCHANGE}", ours_alone, bound, 1 / world.size)
        yield ratio(f"{title}: speed against {NO_EXCHANGE}", bound, ours)
    if TORCH_RING in timings:
        yield ratio(f"{title}: speed against {TORCH_RING}", timings[TORCH_RING].seconds, ours, at_least=speed_up)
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
    yield ratio(f"{title}: speed against the causal call", timings["causal"].seconds, ours, at_least=4)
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
    name = "link: balanced's speed against its own with no limit"
    yield ratio(name, balanced, slow_balanced, at_least=0.9 if mbit is None else None)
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
    title, has_target = f"balanced, ring of {ring_size}", ring_size == 8
    sent = ([cost.tokens_sent for cost in costs] for costs in (balanced, zigzag))
    yield ratio(f"{title}: bytes against zigzag", next(sent), next(sent), at_most=0.5 if has_target else None)
    yield ratio(
        f"{title}: busiest rank's work against the mean",
        [cost.busiest_work for cost in balanced],
        [cost.mean_work for cost in balanced],
        at_most=1.15 if has_target else None,
    )
