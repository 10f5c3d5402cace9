"""`arcring bench generate`: batched decoding with a cache, against one episode at a time without one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arcring.bench.parity import TOLERANCES, tolerance_for
from arcring.bench.results import Measurement, agreement, mean, ratio
from arcring.bench.timing import OURS, Timings, Variant, time_variants
from arcring.bench.workload import CommonOptions, Workload
from arcring.config.settings import require
from arcring.config.values import Values
from arcring.data.augmentation import View
from arcring.data.batches import Attention
from arcring.data.episodes import SIZE_TOKENS, Episode
from arcring.data.tokenizer import Column, Role, size_symbol
from arcring.errors import ArcringError, UserError
from arcring.inference.batching import Row, batches, buckets_for, default_tokens, uses_buckets
from arcring.inference.buckets import Buckets
from arcring.inference.decoding import Generated, GreedyDecoder
from arcring.inference.graphs import StepGraphs
from arcring.model.blocks import Positions
from arcring.model.building import supports_cache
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


def measure(options: Options, workload: Workload) -> Iterator[Measurement]:
    model, settings = workload.plain_model(workload.dtype).eval(), workload.settings.model
    tokens = workload.settings.inference.generate_tokens or default_tokens(model, settings)
    [many] = workload.batches(1, 1000)
    side = round(float(np.mean([each.target_tokens - SIZE_TOKENS for each in many])) ** 0.5)
    if workload.setup.parent is None and supports_cache(model):
        _always_answer_with(side, model)

    def as_row(number: int, episode: Episode) -> Row:
        read, prompt = episode.lengths(settings)
        return Row(str(number), episode, read, prompt + SIZE_TOKENS + side**2)

    views, rounds = range(workload.settings.inference.views), []
    for queries in workload.batches(options.repeats, options.sample):
        episodes = [each._replace(answer=None, view=View(view % 8)) for view in views for each in queries]
        rounds.append([as_row(*numbered) for numbered in enumerate(episodes)])
    buckets = buckets_for(list(chain(*rounds)), settings, tokens) if uses_buckets(model) else Buckets(tokens)

    def batched(decoder: GreedyDecoder, rows: list[Row]) -> list[Generated]:
        """In batches of similar length, as in an evaluation."""
        work = list(batches(rows, buckets))
        answers = chain(*decoder.generate([row.episode for row in batch] for batch in work))
        by_key = {row.key: answer for row, answer in zip(chain(*work), answers, strict=True)}
        return [by_key[row.key] for row in rows]

    def one_at_a_time(rows: list[Row]) -> list[Generated]:
        answers = []
        for row in rows[: options.sample]:
            baseline = EncodesOnce(model) if supports_cache(model) else model
            answers += next(GreedyDecoder(baseline, settings, Buckets(tokens)).generate([[row.episode]]))
        return answers

    decoder = GreedyDecoder(model, settings, buckets)
    methods: dict[str, Callable[[list[Row]], list[Generated]]] = {
        OURS: partial(batched, decoder),
        UNCACHED: one_at_a_time,
    }
    if buckets.shapes:
        methods[EAGER] = partial(batched, GreedyDecoder(model, settings, buckets, capture=False))
    variants = {name: _variant(method) for name, method in methods.items()}
    timings = time_variants(workload.world, variants, [min(rounds[0], key=lambda row: row.tokens)], rounds)
    if StepGraphs.capture_failed:
        raise ArcringError("the capture of a CUDA graph failed, so there is nothing to compare with eager decoding.")

    ours = _rate("tokens a second", timings[OURS])
    yield ours
    yield mean("cells in an answer", [_cells(each) for answers in timings[OURS].results for each in answers])
    if EAGER in timings:
        yield Measurement("CUDA graphs captured", decoder.graphs.captures)
    for name in (name for name in (UNCACHED, EAGER) if name in timings):
        theirs = _rate(f"tokens a second with {name}", timings[name])
        samples = [a / b for a, b in zip(ours.samples, theirs.samples, strict=True)]
        yield theirs
        yield Measurement(f"speed against {name}", ours.value / theirs.value, samples, 20 if name == UNCACHED else None)
        yield from _compare_answers(workload, name, timings[OURS].results, timings[name].results)


class EncodesOnce(nn.Module):
    """The baseline's model, for one episode: the encoder runs once, and the decoder on the whole prefix each step."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model
        self._memory: tuple[Tensor, Positions] | None = None

    def forward(self, encoder_tokens: Tensor, decoder_tokens: Tensor, _attention: Attention) -> Tensor:
        self._memory = self._memory or self.model.encode(encoder_tokens, _attend)
        x, positions = self.model.embed(decoder_tokens)
        for block in self.model.decoder:
            x = block(x, positions, partial(_attend, causal=True), *self._memory, _attend)
        return self.model.logits(x[-1:], decoder_tokens[-1:]).expand(len(x), -1)  # Only the last row is read.


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    if not len(k):
        return torch.zeros_like(q)
    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)[0].transpose(0, 1)


@torch.no_grad()
def _always_answer_with(side: int, model: Transformer) -> None:
    """An untrained model picks any size, which decides the work. Give it that of the data's mean answer."""
    roles = int(model.tokenizer.offsets[Column.ROLE])
    model.feature_embedding[[roles + Role.HEIGHT, roles + Role.WIDTH], 0] = 100
    model.head.weight[size_symbol(side), 0] = 10


def _variant(method: Callable[[list[Row]], list[Generated]]) -> Variant[list[Row]]:
    return Variant(lambda rows: partial(method, rows))


def _cells(answer: Generated) -> int:
    assert answer.grid is not None  # These views have no --augment.
    return answer.grid.size


def _rate(name: str, timings: Timings) -> Measurement:
    return ratio(
        name, [sum(SIZE_TOKENS + _cells(each) for each in answers) for answers in timings.results], timings.seconds
    )


def _compare_answers(
    workload: Workload, name: str, ours: Sequence[list[Generated]], theirs: Sequence[list[Generated]]
) -> Iterator[Measurement]:
    """Greedy answers differ after a near tie. That is common in 16 bits or TF32, where it is only reported."""
    pairs = [pair for both in zip(ours, theirs, strict=True) for pair in zip(*both, strict=False)]
    same = [np.array_equal(np.asarray(a.grid), np.asarray(b.grid)) for a, b in pairs]
    yield Measurement(f"share of answers that are the same with {name}", sum(same) / len(same))
    tolerance = tolerance_for(workload.settings, workload.world.device)
    errors = [
        abs(a.log_probability - b.log_probability) / max(1, -b.log_probability) if equal else np.inf
        for (a, b), equal in zip(pairs, same, strict=True)
        if equal or (tolerance == TOLERANCES["float32"] and min(a.margin, b.margin) > TIE)
    ]
    yield agreement(workload.world, f"largest difference in log-probability with {name}", errors, tolerance)
