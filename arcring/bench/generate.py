"""`arcring bench generate`: batched decoding with a cache, against one episode at a time without one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch

from arcring.bench.parity import TOLERANCES, tolerance_for
from arcring.bench.race import OURS, Contender, Figure, Laps, agreement, mean, race, ratio
from arcring.bench.workload import CommonOptions, Workload
from arcring.config.settings import require
from arcring.config.values import Values
from arcring.data.augmentation import View
from arcring.data.episodes import SIZE_TOKENS, Episode
from arcring.data.tokenizer import Column, Role, size_symbol
from arcring.errors import ArcringError, UserError
from arcring.inference.decoding import Generated, generate
from arcring.inference.graphs import Repeater
from arcring.inference.plan import Row, batches, default_tokens
from arcring.inference.reference import generate_uncached
from arcring.model.transformer import Transformer

UNCACHED, EAGER = "no cache", "no CUDA graphs"
TIE = 1e-4  # Rounding may decide between colours whose log-probabilities are this close.


@dataclass(frozen=True)
class Options(CommonOptions):
    """Greedy generation of queries under their views. Without --config each stack has two layers."""

    DEFAULTS: ClassVar[Values] = {"encoder_layers": 2, "decoder_layers": 2}

    ranks: int | None = 1
    """Always 1, since ranks generate without each other."""
    repeats: int = 3
    """Batches to measure, after one to warm up."""
    sample: int = 2
    """Queries in a batch. We answer each under --views views, the slow baseline under one. Tokens a second count."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "sample", 1)
        if self.ranks != 1:
            raise UserError("each rank generates alone, so this benchmark runs on one. Leave out --ranks.")


def measure(options: Options, workload: Workload) -> Iterator[Figure]:
    model, device = workload.plain_model(workload.dtype).eval(), workload.world.device
    tokens = workload.settings.inference.generate_tokens or default_tokens(model)
    [many] = workload.batches(1, 1000)
    side = round(float(np.mean([each.target_tokens - SIZE_TOKENS for each in many])) ** 0.5)
    if workload.setup.parent is None:
        _always_answer_with(side, model)

    def length(episode: Episode) -> int:
        return sum(episode.lengths(model.settings))

    def answer(repeater: Repeater, episodes: list[Episode]) -> list[Generated]:
        """In batches of like length, as in an evaluation."""
        items = [Row(str(n), each, length(each) + SIZE_TOKENS + side**2) for n, each in enumerate(episodes)]
        found: dict[str, Generated] = {}
        for batch in batches(items, tokens):
            answers = generate(model, [item.episode for item in batch], tokens, repeater=repeater)
            found |= {item.key: each for item, each in zip(batch, answers, strict=True)}
        return [found[item.key] for item in items]

    def cached(repeater: Repeater, episodes: list[Episode]) -> Callable[[], list[Generated]]:
        return partial(answer, repeater, episodes)

    def uncached(episodes: list[Episode]) -> Callable[[], list[Generated]]:
        return lambda: [generate_uncached(model, each) for each in episodes[: options.sample]]

    repeater = Repeater(device)
    contenders = {OURS: Contender(partial(cached, repeater)), UNCACHED: Contender(uncached)}
    if device.type == "cuda":
        contenders[EAGER] = Contender(partial(cached, Repeater(torch.device("cpu"))))
    rounds = [
        [
            each._replace(answer=None, view=View(n % 8))
            for n in range(workload.settings.inference.views)
            for each in queries
        ]
        for queries in workload.batches(options.repeats, options.sample)
    ]
    laps = race(workload.world, contenders, [min(rounds[0], key=length)], rounds)
    if EAGER in laps and not repeater.static:
        raise ArcringError("the capture of a CUDA graph failed, so there is nothing to compare with eager decoding.")

    ours = _rate("tokens a second", laps[OURS])
    yield ours
    yield mean("cells in an answer", [each.grid.size for answers in laps[OURS].results for each in answers])
    if EAGER in laps:
        yield Figure("CUDA graphs captured", repeater.captures)
    for name in (name for name in (UNCACHED, EAGER) if name in laps):
        theirs = _rate(f"tokens a second with {name}", laps[name])
        samples = [a / b for a, b in zip(ours.samples, theirs.samples, strict=True)]
        yield theirs
        yield Figure(f"speed against {name}", ours.value / theirs.value, samples, 20 if name == UNCACHED else None)
        yield from _compare_answers(workload, name, laps[OURS].results, laps[name].results)


@torch.no_grad()
def _always_answer_with(side: int, model: Transformer) -> None:
    """An untrained model picks any size, which decides the work. Give it that of the data's mean answer."""
    roles = int(model.tokenizer.offsets[Column.ROLE])
    model.feature_embedding[[roles + Role.HEIGHT, roles + Role.WIDTH], 0] = 100
    model.head.weight[size_symbol(side), 0] = 10


def _rate(name: str, laps: Laps) -> Figure:
    return ratio(
        name, [sum(SIZE_TOKENS + each.grid.size for each in answers) for answers in laps.results], laps.seconds
    )


def _compare_answers(
    workload: Workload, name: str, ours: Sequence[list[Generated]], theirs: Sequence[list[Generated]]
) -> Iterator[Figure]:
    """Greedy answers part for good at a near tie. In 16 bits or TF32 that is common, so there it is only reported."""
    pairs = [pair for both in zip(ours, theirs, strict=True) for pair in zip(*both, strict=False)]
    same = [np.array_equal(a.grid, b.grid) for a, b in pairs]
    yield Figure(f"share of answers that are the same with {name}", sum(same) / len(same))
    tolerance = tolerance_for(workload.settings, workload.world.device)
    errors = [
        abs(a.log_probability - b.log_probability) / max(1, -b.log_probability) if equal else np.inf
        for (a, b), equal in zip(pairs, same, strict=True)
        if equal or (tolerance == TOLERANCES["float32"] and min(a.margin, b.margin) > TIE)
    ]
    yield agreement(workload.world, f"largest difference in log-probability with {name}", errors, tolerance)
