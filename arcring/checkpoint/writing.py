"""The planner and the storage writer that `dcp.save` is given."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

from arcring.checkpoint.manifest import Files, flush_file
from arcring.errors import ArcringError
from arcring.runtime.shards import local


class Snapshot(dcp.DefaultSavePlanner):
    """CPU copies of this rank's shards, and the plan for writing them. Both are reused while the tensors fit.

    `dcp.async_save` makes its copies tensor by tensor, and pauses training many times as long. torch's own plan cache
    is shared by all savers of a process.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__(dedup_save_to_lowest_rank=True)
        self._signature = _signature(tensors)
        self._unplanned = dict(tensors)  # Only their shapes and placements are read.
        self._devices = {shard.device for shard in map(local, tensors.values()) if shard.is_cuda}
        self._copies = {
            name: torch.empty(shard.shape, dtype=shard.dtype, device="cpu", pin_memory=shard.is_cuda)
            for name, shard in zip(tensors, map(local, tensors.values()), strict=True)
        }
        self._items: list[dcp.WriteItem] | None = None
        self._metadata: dcp.Metadata | None = None

    def fits(self, tensors: dict[str, Tensor]) -> bool:
        return _signature(tensors) == self._signature

    def take(self, tensors: dict[str, Tensor]) -> None:
        if tensors:
            torch._foreach_copy_(list(self._copies.values()), list(map(local, tensors.values())), non_blocking=True)
        for device in self._devices:
            torch.cuda.current_stream(device).synchronize()

    @torch.no_grad()
    def create_local_plan(self) -> dcp.SavePlan:
        """Empty after the first save."""
        tensors, self._unplanned = self._unplanned, {}
        plan = create_default_local_save_plan(tensors, self.is_coordinator)
        return replace(plan, planner_data={name: (name,) for name in tensors})

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        if any(plan.planner_data != all_plans[0].planner_data for plan in all_plans):
            raise ValueError("the ranks are saving different tensors")
        if self._metadata is None:
            all_plans, self._metadata = super().create_global_plan(all_plans)
        return all_plans, replace(self._metadata)

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        if self._items is None:
            self._items = new_plan.items
        return replace(new_plan, items=self._items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._copies[write_item.index.fqn]


def _signature(tensors: dict[str, Tensor]) -> list[tuple]:
    return [(name, type(tensor), tensor.shape, tensor.dtype, tensor.is_cuda) for name, tensor in tensors.items()]


class Writer(dcp.FileSystemWriter):
    """Each rank writes, flushes and checksums its file. Then rank 0 calls `publish`, or sets `failure`.

    Errors travel as text. torch drops their cause on the way, and torch 2.11 cannot send them on Python 3.13.
    """

    def __init__(self, folder: Path, publish: Callable[[Files], None]) -> None:
        # Without copy-ahead, the writer's thread never touches CUDA.
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)
        self._folder, self._publish = folder, publish
        self.failure: str | None = None

    def storage_meta(self) -> None:
        """Format 1 has none. It would pickle the path of the temporary folder."""

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan  # `_write` makes the folder, where an error is caught.

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future:
        report: torch.futures.Future = torch.futures.Future()
        try:
            report.set_result(self._write(plan, planner) if plan.items else ([], {}))
        except Exception as error:
            report.set_result(_explain(error))
        return report

    def _write(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> tuple[list, Files]:
        self._folder.mkdir(parents=True, exist_ok=True)
        results = super().write_data(plan, planner).wait()
        name = results[0].storage_data.relative_path
        return results, {name: flush_file(self._folder / name)}

    def finish(self, metadata: dcp.Metadata, results: list[Any]) -> None:
        self.failure = next((report for report in results if isinstance(report, str)), None)
        if self.failure is None:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                super().finish(metadata, [written for written, _ in results])
                self._publish({name: entry for _, files in results for name, entry in files.items()})
            except Exception as error:
                self.failure = _explain(error)
        # `dcp.save` goes on to broadcast the metadata, which no rank needs.
        metadata.state_dict_metadata = metadata.storage_data = metadata.planner_data = {}


def _explain(error: BaseException) -> str:
    if isinstance(error, ArcringError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.strerror or error} on rank {dist.get_rank()}. Free some space, or check the disk."
    if error.__context__:  # After a failed write, `torch.save` fails again as it closes its archive.
        return _explain(error.__context__)
    return f"{error!r} on rank {dist.get_rank()}."
