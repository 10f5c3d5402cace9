"""`arcring bench checkpoint`: how long training pauses for a save, against a plain `dcp.save` of the same state."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from arcring.bench.measurement import OURS, Measurement, Variant, agreement, mean, ratio, time_variants
from arcring.bench.workload import CommonOptions, Workload
from arcring.checkpoint import Saver, open_checkpoint
from arcring.files import user_path
from arcring.runtime.world import local
from arcring.training.schedule import Position

WHOLE, PLAIN = "arcring, waited for", "dcp.save"


@dataclass(frozen=True)
class Options(CommonOptions):
    """Saving the weights and optimizer state of a model."""

    folder: Path | None = None
    """Write to a temporary folder in this one, which all ranks must share. The default is the system's."""


def measure(options: Options, workload: Workload) -> Iterator[Measurement]:
    parent = options.folder and user_path(options.folder)
    folder = Path(workload.world.on_main(lambda: tempfile.mkdtemp(prefix="arcring-bench-", dir=parent)))
    try:
        yield from _measure_in(folder, options.repeats, workload)
    finally:
        if workload.world.is_main:
            shutil.rmtree(folder, ignore_errors=True)


def _measure_in(folder: Path, repeats: int, workload: Workload) -> Iterator[Measurement]:
    world, trainer = workload.world, workload.trainer()
    with torch.no_grad():
        for moment in trainer.optimizer.state.values():
            local(moment).uniform_()
    saver = Saver(folder / "ours", None, keep_last=1, keep_every=None, background=True, timeout=world.timeout)

    def ours(wait: bool, step: int) -> Callable[[], None]:
        def save() -> None:
            saver.save(trainer.tensors(), workload.setup.record.state(asdict(Position(step))), step=step, epoch=0)
            if wait:
                saver.wait()

        return save

    def plain(step: int) -> Callable[[], object]:
        world.on_main(lambda: shutil.rmtree(folder / "plain", ignore_errors=True))
        return lambda: dcp.save(trainer.tensors(), checkpoint_id=folder / "plain")

    variants = {
        OURS: Variant(partial(ours, False), settle=saver.wait),
        WHOLE: Variant(partial(ours, True)),
        PLAIN: Variant(plain),
    }
    timings = time_variants(world, variants, 0, range(1, repeats + 1))
    saver.close()

    tensors = trainer.tensors()
    yield Measurement("MiB of state", sum(each.numel() * each.element_size() for each in tensors.values()) / (1 << 20))
    yield mean("seconds that training pauses", timings[OURS].seconds)
    yield mean("seconds until the checkpoint is published", timings[WHOLE].seconds)
    yield mean("seconds of dcp.save", timings[PLAIN].seconds)
    yield ratio("pause against dcp.save", timings[OURS].seconds, timings[PLAIN].seconds)
    loaders = open_checkpoint(folder / "ours").load, partial(dcp.load, checkpoint_id=folder / "plain")
    yield agreement(world, "tensors that differ once loaded", [_differing(tensors, load) for load in loaders], 0)


@torch.no_grad()
def _differing(tensors: dict[str, Tensor], load: Callable[[dict[str, Tensor]], None]) -> int:
    loaded = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    load(loaded)
    return sum(not torch.equal(local(loaded[name]), local(tensor)) for name, tensor in tensors.items())
