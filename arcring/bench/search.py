"""`arcring bench search`: guessing ahead, and rescoring with a cached prompt, against the plain ways to do each."""

from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from arcring.bench.measurement import Measurement, Timings, Variant, agreement, ratio, time_variants
from arcring.bench.parity import tolerance_for
from arcring.config.settings import require
from arcring.config.values import Values
from arcring.data.batches import local_batch, never_cancel
from arcring.data.episodes import Episode
from arcring.errors import UserError
from arcring.inference.compute import Computer
from arcring.inference.journal import Results
from arcring.inference.loading import LoadedModel, read_ensemble
from arcring.inference.options import ModelOptions
from arcring.inference.plan import JobBatch, Plan, Row, batch_tokens, batches
from arcring.inference.voting import as_grid, as_text
from arcring.models.buckets import Buckets
from arcring.models.family import Decoder
from arcring.runtime.world import World
from arcring.tasks.draws import derive_seed
from arcring.tasks.sources import load_source
from arcring.tasks.task import TaskSet

THRESHOLD, CANDIDATES = 0.2, 8
Counted = tuple[int, Results]
"""The calls of the model, and each job's grids with their log-probabilities."""
Work = Callable[[], Counted]


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Search, rescoring and greedy decoding, with the model and the tasks of `arcring solve`."""

    parts: tuple[Literal["search", "rescoring", "greedy"], ...] = ("search", "rescoring", "greedy")
    """The search has a threshold of 0.2 unless one is set. `greedy` is for pretrained models."""
    sample: int = 8
    """Tasks to measure on."""
    repeats: int = 1
    """Rounds to measure, after one on the smallest task to warm up."""
    json: bool = False
    """Print one JSON object."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "sample repeats", 1)


class _Counting(Computer):
    def __init__(self, guesses_ahead: bool) -> None:
        super().__init__()
        self._guesses_ahead, self.decoders = guesses_ahead, []  # type: ignore[var-annotated]

    def decoder(self, loaded: LoadedModel, buckets: Buckets) -> Decoder:
        self.decoders.append(super().decoder(loaded, buckets))
        self.decoders[-1].guesses_ahead = self._guesses_ahead
        return self.decoders[-1]

    def count(self, work: Callable[[], Results]) -> Counted:
        results = work()
        return sum(each.calls for each in self.decoders), results


def measure(options: Options, changes: Values, world: World) -> tuple[dict[str, Any], list[Measurement]]:
    """The calls and seconds of each method in one round, and the ratios between them."""
    (_, loaded), *others = read_ensemble(options.models(changes), world, changes, adapts=False)
    if others or not loaded.family.tokenizer.masks.causal:
        raise UserError("this benchmark takes one model, which must write token by token.")
    loaded.family.prepare_device(world.device)
    everything = load_source(options.tasks)
    rows = [row for row, task in enumerate(everything) if Plan([loaded], TaskSet.from_tasks([task])).total]
    if not (rows := sorted(rows, key=lambda row: derive_seed("sample", everything.ids[row]))[: options.sample]):
        raise UserError(f"{options.tasks}: no task has a test input within the model's --max-side.")
    smallest = min(rows, key=lambda row: sum(pair.input.size for pair in everything[row].demos))
    tasks, warm_up = everything.select(rows), everything.select([smallest])
    inference, tolerance = loaded.settings.inference, tolerance_for(loaded.settings, world.device)

    def changed(**values: Any) -> LoadedModel:
        other = replace(loaded, settings=replace(loaded.settings, inference=replace(inference, **values)))
        vars(other)["model"] = loaded.model
        return other

    searching = changed(search_threshold=inference.search_threshold or THRESHOLD, rescore_views=0)
    rescoring, greedy = changed(views=inference.rescore_views or 1), changed(search_threshold=None, rescore_views=0)
    pairs: dict[str, tuple[str, Any, Any]] = {
        "search": ("plain_search", partial(_answering, searching, True), partial(_answering, searching, False)),
        "rescoring": ("plain_rescoring", partial(_rescoring, rescoring), partial(_plain_rescoring, rescoring)),
    }
    if loaded.settings.model.pretrained is not None:
        pairs["greedy"] = ("transformers", partial(_answering, greedy, True), partial(_transformers, greedy))
    if not pairs.keys() & options.parts:
        raise UserError("--parts names nothing to measure. `greedy` needs a pretrained model.")
    totals, figures = {}, []
    for name in (name for name in pairs if name in options.parts):
        baseline, *methods = pairs[name]
        variants = dict(zip((name, baseline), map(Variant, methods), strict=True))
        timings = time_variants(world, variants, warm_up, [tasks] * options.repeats)
        for key, each in timings.items():
            totals[key] = {"model_calls": each.results[0][0], "seconds": sum(each.seconds) / options.repeats}
            figures += [Measurement(f"{key}: {unit.replace('_', ' ')}", value) for unit, value in totals[key].items()]
        figures += _compare(name, baseline, timings[name], timings[baseline], world, tolerance)
    return {"tasks": len(tasks), "views": inference.views} | totals, figures


def _compare(
    name: str, baseline: str, ours: Timings, theirs: Timings, world: World, tolerance: float
) -> Iterator[Measurement]:
    """Answers differ after a near tie, so their agreement is only reported. Log-probabilities must agree."""
    (calls, found), (their_calls, expected) = ours.results[0], theirs.results[0]
    yield Measurement(f"{name}: calls of {baseline} for each of its own", their_calls / calls)
    yield ratio(f"{name}: speed against {baseline}", theirs.seconds, ours.seconds)
    if name != "rescoring":
        same = [found[job].keys() == expected[job].keys() for job in expected]
        yield Measurement(f"{name}: share of views with the same grids", sum(same) / len(same))
    if name == "greedy":  # `generate` gives no log-probabilities.
        return
    errors = [
        abs(found[job][grid] - score) / max(1, -score)
        for job, scores in expected.items()
        for grid, score in scores.items()
        if grid in found[job]
    ]
    yield agreement(world, f"{name}: largest difference in log-probability", errors, tolerance)


def _answering(loaded: LoadedModel, guesses_ahead: bool, tasks: TaskSet) -> Work:
    computer = _Counting(guesses_ahead)

    def work() -> Results:
        results = computer.answer([loaded], tasks.without_solutions(), never_cancel)
        return {job: {vote.grid: vote.log_probability for vote in votes or ()} for job, votes in results.items()}

    return partial(computer.count, work)


def _batches(loaded: LoadedModel, tasks: TaskSet) -> list[list[Row]]:
    stages = Plan([loaded], tasks.without_solutions()).stages({})
    return [item.data.rows for stage in stages for item in stage(never_cancel) if item.data.rows]


def _with_candidates(loaded: LoadedModel, tasks: TaskSet) -> Iterator[Row]:
    """They are the solution, or else the input, with other colours in the corners, so that no two start alike."""
    by_id = dict(zip(tasks.ids, tasks, strict=True))
    for row in chain(*_batches(loaded, tasks)):
        given, output = by_id[row.job.task].tests[row.job.test]
        grid = given if output is None or max(output.shape) > loaded.settings.model.max_side else output
        grids = np.repeat(grid[None], CANDIDATES, axis=0)
        grids[:, [0, 0, -1, -1], [0, -1, 0, -1]] = np.arange(CANDIDATES)[:, None]
        yield row._replace(job=row.job._replace(kind="rescore"), grids=list(map(as_text, grids)))


def _rescoring(loaded: LoadedModel, tasks: TaskSet) -> Work:
    computer, buckets = _Counting(True), Buckets(batch_tokens(loaded))
    parts = batches(list(_with_candidates(loaded, tasks)), buckets)
    work = [JobBatch(loaded, buckets, [row.job for row in rows], rows) for rows in parts]
    return partial(computer.count, lambda: dict(ChainMap(*computer.compute(work, never_cancel))))


def _plain_rescoring(loaded: LoadedModel, tasks: TaskSet) -> Work:
    """One forward pass of training for each candidate."""
    rows, family = list(_with_candidates(loaded, tasks)), loaded.family

    @torch.no_grad()
    def score(episode: Episode, grid: str) -> float:
        batch = local_batch([episode._replace(answer=as_grid(grid))], family.tokenizer, loaded.device)
        logits = family.logits(loaded.model, batch.encoder, batch.decoder, batch.attention())[-1]
        return -F.cross_entropy(logits[batch.in_answer], batch.targets[batch.in_answer], reduction="sum").item()

    return lambda: (CANDIDATES * len(rows), {row.job: {n: score(row.episode, n) for n in row.grids} for row in rows})


def _transformers(loaded: LoadedModel, tasks: TaskSet) -> Work:
    """`generate` with its cache, on the same batches. It writes as many tokens as we do, and checks none of them."""
    _, ours = _answering(loaded, True, tasks)()
    tokenizer: Any = loaded.family.tokenizer
    model: Any = loaded.family.build_reference(1, loaded.weights).to(loaded.device, loaded.dtype).eval()
    answers_to = loaded.family.decoder(loaded.model, Buckets(0)).answers_to  # type: ignore[attr-defined]

    def work() -> Counted:
        calls, results = 0, {}
        for rows in _batches(loaded, tasks):
            episodes = [row.episode for row in rows]
            prompts = [torch.tensor(encoder or decoder) for encoder, decoder, _ in map(tokenizer.text, episodes)]
            ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left").to(loaded.device)
            expected = [
                answer.tokens(row.episode.view.apply(as_grid(next(iter(ours[row.job]), "1:0"))))
                for answer, row in zip(answers_to(episodes), rows, strict=True)
            ]
            count = max(map(len, expected))
            options = {"max_new_tokens": count, "pad_token_id": tokenizer.pad, "do_sample": False}
            options["eos_token_id"] = len(tokenizer.vocabulary)  # No token has this number, so no row ends early.
            written = model.generate(ids.clamp(0), attention_mask=ids >= 0, use_cache=True, **options)[:, -count:]
            for row, tokens, wanted in zip(rows, written.tolist(), expected, strict=True):
                results[row.job] = dict.fromkeys(ours[row.job] if tokens[: len(wanted)] == wanted else ())
            calls += count
        return calls, results

    return work
