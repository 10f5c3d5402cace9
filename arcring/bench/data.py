"""How fast one core turns tasks into batches."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import median

from arcring.bench.measurement import Measurement
from arcring.bench.workload import CommonOptions, Workload
from arcring.data.batches import micro_batch
from arcring.data.sampler import Sampler
from arcring.runtime.world import Topology

BATCHES = 30


@dataclass(frozen=True)
class Options(CommonOptions):
    """Tokens a second that one core samples, tokenises, packs and plans, over a run's first 30 batches."""

    ranks: int | None = 1
    """Ranks to start where torchrun has not. Each prepares whole batches, and rank 0's speed is shown."""
    repeats: int = 3
    """Rounds to measure. Each starts with nothing cached, and the result is their median."""


def measure(options: Options, workload: Workload) -> Iterator[Measurement]:
    speeds = [_tokens_per_second(workload) for _ in range(options.repeats)]
    yield Measurement("tokens a second on one core", median(speeds), speeds)


def _tokens_per_second(workload: Workload) -> float:
    setup, settings, tokens = workload.setup, workload.settings, 0
    start = time.perf_counter()
    sampler = Sampler(
        setup.sampler.corpus, settings.model, settings.episodes, settings.training.seed, setup.record.task_rows
    )
    tokenizer = workload.family.tokenizer
    for span in islice(setup.schedule.spans(0, 0), BATCHES):
        micro = micro_batch(sampler.episodes(span.start, span.stop), tokenizer, Topology(), settings.speed.token_budget)
        tokens += sum(len(batch.encoder) + len(batch.decoder) for batch in micro.passes)
    return tokens / (time.perf_counter() - start)
