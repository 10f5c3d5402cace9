"""Independent jobs shared out over the ranks, with their results kept in a journal."""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

from arcring.inference.journal import Journal, Results
from arcring.inference.packed import CancelCheck
from arcring.runtime.heartbeat import Heartbeat
from arcring.runtime.stopping import Stopped, StopSignal
from arcring.runtime.world import World


class WorkItem(NamedTuple):
    keys: Sequence[str]
    cost: float
    compute: Callable[[CancelCheck], Results]
    """Gives a JSON value for each key."""


def assign(costs: Sequence[float], ranks: int) -> list[int]:
    """Each job's rank. In their order, jobs go to the rank with the least to do."""
    loads = [(0.0, rank) for rank in range(ranks)]
    owners = []
    for cost in costs:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        owners.append(rank)
    return owners


class WorkQueue:
    """The ranks at work. Making one is collective, and so is `run`, after which all have the same `results`."""

    def __init__(
        self, world: World, stop_signal: StopSignal | None, journal: Journal | None, report: Callable[[int], None]
    ) -> None:
        """`report` is told now and then how many results the ranks have in all."""
        self._world, self._stop_signal, self._journal, self._report = world, stop_signal, journal, report
        self.results: Results = world.on_main(journal.read) if journal else {}

    def run(self, jobs: Sequence[WorkItem]) -> None:
        """Do the jobs that lack a result. If that raises `Stopped`, `results` has all that was finished."""
        jobs = [job for job in jobs if not all(key in self.results for key in job.keys)]
        owners = assign([job.cost for job in jobs], self._world.size)
        before, fresh = len(self.results), {}
        heartbeat = Heartbeat(self._world, self._stop_signal, lambda done: self._report(before + done))

        def work() -> None:
            for job, owner in zip(jobs, owners, strict=True):
                if owner == self._world.rank:
                    heartbeat.check_cancel()
                    results = {
                        key: value
                        for key, value in job.compute(heartbeat.check_cancel).items()
                        if key not in self.results
                    }
                    if self._journal is not None:
                        self._journal.append(results)
                    fresh.update(results)
                    heartbeat.done = len(fresh)

        try:
            heartbeat.run(work)
        except Stopped:
            self._merge(fresh)
            raise
        self._merge(fresh)

    def _merge(self, fresh: Results) -> None:
        for results in self._world.gather(fresh):
            self.results |= results
