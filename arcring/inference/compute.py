"""Running batches of jobs on this rank's models. Work that runs out of memory is done again in a cheaper way."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from arcring.data.batches import CancelCheck
from arcring.inference.journal import Job, Results
from arcring.inference.loading import LoadedModel
from arcring.inference.plan import JobBatch, Plan
from arcring.inference.voting import Vote, as_grid, as_text
from arcring.models.buckets import Buckets
from arcring.models.family import Decoder, Generated
from arcring.runtime.failures import is_out_of_memory
from arcring.tasks.task import Grid, TaskSet


class Computer:
    def __init__(self) -> None:
        self.captures = 0
        """The number of CUDA graphs that it has captured."""

    def decoder(self, loaded: LoadedModel, buckets: Buckets) -> Decoder:
        return loaded.family.decoder(loaded.model, buckets)

    def answer(self, members: Sequence[LoadedModel], tasks: TaskSet, check_cancel: CancelCheck) -> Results:
        """All the work on these tasks."""
        results: Results = {}
        for stage in Plan(members, tasks).stages(results):
            for computed in self.compute([item.data for item in stage(check_cancel)], check_cancel):
                results |= computed
        return results

    def compute(self, batches: Sequence[JobBatch], check_cancel: CancelCheck) -> Iterator[Results]:
        """Each batch's results. A model gets all its consecutive batches at once, so that it can work ahead."""
        for _, same in groupby(batches, lambda batch: id(batch.loaded)):
            work = list(same)
            while work:
                try:
                    for results in self._run(work[:], check_cancel):
                        del work[0]
                        yield results
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                if work:  # Only here has the error let go of the tensors.
                    yield self._cheaper(work.pop(0), check_cancel)

    def _cheaper(self, batch: JobBatch, check_cancel: CancelCheck) -> Results:
        """Halve the batch, without padding. A single row loses half its demonstrations, and at last its result."""
        half, results, row = len(batch.rows) // 2, {}, batch.rows[0]
        parts = [batch.rows[:half], batch.rows[half:]]
        if not half and batch.buckets.shapes:
            parts = [[row]]
        elif not half:
            context, slots, kept = row.episode.context, row.episode.slots, len(row.episode.context) // 2
            shorter = row._replace(episode=row.episode._replace(context=context[:kept], slots=slots[:kept]))
            parts, results = [[shorter]] * bool(context), {row.job: None, Job("memory", row.job.task): True}
        unpadded = Buckets(batch.buckets.tokens // 2)
        for computed in self.compute(
            [JobBatch(batch.loaded, unpadded, [each.job for each in part], part) for part in parts], check_cancel
        ):
            results |= computed
        return results

    def _run(self, work: Sequence[JobBatch], check_cancel: CancelCheck) -> Iterator[Results]:
        loaded, buckets, jobs, _ = work[0]
        if loaded is None:
            yield from (dict.fromkeys(batch.jobs) for batch in work)
            return
        decoder, captured = self.decoder(loaded, buckets), self.captures
        if jobs[0].kind == "rescore":
            queries = ([(row.episode, list(map(as_grid, row.grids))) for row in batch.rows] for batch in work)
            for batch, scores in zip(work, decoder.log_probabilities(queries, check_cancel), strict=True):
                rows = zip(batch.rows, scores, strict=True)
                yield {row.job: dict(zip(row.grids, each, strict=True)) for row, each in rows}
            return
        episodes, max_side = ([row.episode for row in batch.rows] for batch in work), loaded.settings.model.max_side
        for batch, answers in zip(work, decoder.generate(episodes, check_cancel), strict=True):
            self.captures = captured + decoder.captures
            yield {job: _as_votes(each, max_side) for job, each in zip(batch.jobs, answers, strict=True)}


def _as_votes(answer: Generated, max_side: int) -> list[Vote]:
    """Undoing --augment may fail, give a grid that is too large, or give one grid twice. Those get no vote."""

    def text(grid: Grid | None) -> str | None:
        return None if grid is None or max(grid.shape) > max_side else as_text(grid)

    votes: dict[str, Vote] = {}
    if greedy := text(answer.grid):
        votes[greedy] = Vote(greedy, answer.log_probability, text(answer.runner_up) or greedy, answer.margin)
    for grid, log_probability in answer.others:
        if other := text(grid):
            votes.setdefault(other, Vote(other, log_probability, other, math.inf))
    return list(votes.values())
