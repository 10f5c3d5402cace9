"""`arcring bench generate`: batched decoding with a cache, against one episode at a time without one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import ClassVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from arcring.bench.measurement import OURS, Measurement, Timings, Variant, agreement, mean, ratio, time_variants
from arcring.bench.parity import TOLERANCES, tolerance_for
from arcring.bench.workload import CommonOptions, Workload
from arcring.config.settings import require
from arcring.config.values import Values
from arcring.data.augmentation import COLOURS, View
from arcring.data.batches import Attention, to_device
from arcring.data.episodes import Episode
from arcring.errors import ArcringError, UserError
from arcring.inference.journal import Job
from arcring.inference.loading import LoadedModel
from arcring.inference.plan import Row, batches, buckets_for, expected_lengths
from arcring.models.buckets import StepGraphs
from arcring.models.cache import Forward, inference
from arcring.models.decoder import SearchDecoder
from arcring.models.family import Generated
from arcring.models.grid.family import GridFamily
from arcring.models.grid.layers import Positions
from arcring.models.grid.tokenizer import SIZE_TOKENS, Column, Role, size_symbol
from arcring.models.grid.transformer import Transformer
from arcring.models.search import Answer, search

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
    model, family = workload.plain_model(workload.dtype).eval(), workload.family
    if not (isinstance(family, GridFamily) and family.tokenizer.masks.causal):
        raise UserError("this benchmark compares ways to write cell by cell, which this model does not do.")
    loaded = LoadedModel(workload.settings, {}, {}, workload.world.device)
    vars(loaded)["model"] = model
    [many] = workload.batches(1, 1000)
    side = round(float(np.mean([each.answer.size for each in many if each.answer is not None])) ** 0.5)
    if workload.setup.parent is None and isinstance(model, Transformer):
        _always_answer_with(side, model)

    def as_row(number: int, episode: Episode) -> Row:
        return Row(Job("answer", "", view=number), episode, *expected_lengths(family.tokenizer, episode, side**2))

    views, rounds = range(workload.settings.inference.views), []
    for queries in workload.batches(options.repeats, options.sample):
        episodes = [each._replace(answer=None, view=View(view % 8)) for view in views for each in queries]
        rounds.append([as_row(*numbered) for numbered in enumerate(episodes)])
    buckets, forward = buckets_for(loaded, list(chain(*rounds))), partial(family.logits, model)

    def batched(decoder: SearchDecoder, rows: list[Row]) -> list[Generated]:
        """In batches of similar length, as in an evaluation."""
        work = list(batches(rows, buckets))
        answers = chain(*decoder.generate([row.episode for row in batch] for batch in work))
        by_job = {row.job: answer for row, answer in zip(chain(*work), answers, strict=True)}
        return [by_job[row.job] for row in rows]

    def one_at_a_time(rows: list[Row]) -> list[Generated]:
        episodes = [row.episode for row in rows[: options.sample]]
        return [
            _uncached(EncodesOnce(model) if type(model) is Transformer else forward, *each, loaded.device)
            for each in zip(decoder.answers_to(episodes), episodes, strict=True)
        ]

    decoder, eager = (cast(SearchDecoder, family.decoder(model, buckets)) for _ in range(2))
    methods: dict[str, Callable[[list[Row]], list[Generated]]] = {
        OURS: partial(batched, decoder),
        UNCACHED: one_at_a_time,
    }
    if buckets.shapes:
        eager.graphs = StepGraphs(loaded.device, capture=False)
        methods[EAGER] = partial(batched, eager)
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
        yield Measurement(f"speed against {name}", ours.value / theirs.value, samples)
        yield from _compare_answers(workload, name, timings[OURS].results, timings[name].results)


@inference()
def _uncached(forward: Forward, answer: Answer, episode: Episode, device: torch.device) -> Generated:
    """Every step runs the model on all tokens so far."""
    work, encoder = search(answer, episode, None, guesses_ahead=False), to_device(answer.encoder, device).int()
    try:
        tokens, _ = next(work)
        while True:
            decoder = to_device(np.concatenate([answer.decoder, answer.stream(tokens, 0)]), device).int()
            logits = forward(encoder, decoder, Attention(_attend, partial(_attend, causal=True), _attend))[-1][-1:]
            scores = torch.cat([part.log_softmax(1) for part in logits.tensor_split([COLOURS], 1)], 1)
            tokens, _ = work.send(scores.cpu().numpy())
    except StopIteration as stop:
        return stop.value


class EncodesOnce:
    """The baseline's stock model, for one episode: the encoder runs once, and only the last token gets logits."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self._memory: tuple[Tensor, Positions] | None = None

    def __call__(self, encoder_tokens: Tensor, decoder_tokens: Tensor, _attention: Attention) -> list[Tensor]:
        self._memory = self._memory or self.model.encode(encoder_tokens, _attend)
        x, positions = self.model.embed(decoder_tokens)
        for block in self.model.decoder:
            x = block(x, positions, partial(_attend, causal=True), *self._memory, _attend)
        return [self.model.logits(x[-1:], decoder_tokens[-1:])]


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    if not len(k):
        return torch.zeros_like(q)
    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)[0].transpose(0, 1)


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
