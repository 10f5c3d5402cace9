"""Independent pieces of work, shared among the ranks, whose results are kept in a journal."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from arcring.data.batches import CancelCheck
from arcring.inference.journal import Job, Journal, Results, count_done
from arcring.runtime.stopping import Stopped, StopSignal, Watcher
from arcring.runtime.world import World

T = TypeVar("T")


class WorkItem(NamedTuple, Generic[T]):
    jobs: Sequence[Job]
    cost: float
    data: T


def assign(costs: Sequence[float], ranks: int) -> list[int]:
    """Each item's rank. In their order, items go to the rank with the least to do."""
    loads = [(0.0, rank) for rank in range(ranks)]
    owners = []
    for cost in costs:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        owners.append(rank)
    return owners


class WorkQueue:
    """Making one is collective. So is `run`, after which all ranks have the same `results`."""

    def __init__(self, world: World, stop_signal: StopSignal | None, journal: Journal | None) -> None:
        self._world, self._stop_signal, self._journal = world, stop_signal, journal
        self.results: Results = world.on_main(journal.read) if journal else {}

    def plan(self, action: Callable[[CancelCheck], T]) -> T:
        """Collective. The result of `action`, which every rank computes, and which a stop can interrupt."""
        watcher = Watcher(self._world, self._stop_signal)
        return watcher.run(lambda: action(watcher.check_cancel))

    def run(
        self,
        items: Sequence[WorkItem[T]],
        compute: Callable[[Sequence[T], CancelCheck], Iterator[Results]],
        report: Callable[[int], None],
    ) -> None:
        """Do the items that lack a result. If that raises `Stopped`, `results` has all that was finished.

        `compute` gets the data of all this rank's items, so that it can work ahead, and yields each item's results.
        `report` is told now and then how many results the ranks have in all.
        """
        items = [item for item in items if not all(job in self.results for job in item.jobs)]
        owners = assign([item.cost for item in items], self._world.size)
        own = [item.data for item, owner in zip(items, owners, strict=True) if owner == self._world.rank]
        before, fresh = count_done(self.results), {}
        watcher = Watcher(self._world, self._stop_signal, lambda done: report(before + done))

        def work() -> None:
            if own:
                watcher.check_cancel()
            for number, computed in enumerate(compute(own, watcher.check_cancel), 1):
                results = {job: result for job, result in computed.items() if job not in self.results}
                if self._journal is not None:
                    self._journal.append(results)
                fresh.update(results)
                watcher.done += count_done(results)
                if number < len(own):  # After the last item the work is done, so there is no need to stop.
                    watcher.check_cancel()

        try:
            watcher.run(work)
        except Stopped:
            self._merge(fresh)
            raise
        self._merge(fresh)

    def _merge(self, fresh: Results) -> None:
        for results in self._world.gather(fresh):
            self.results |= results
