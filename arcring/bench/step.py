"""`arcring bench step`: forward, backward and update, on the batches that training would see."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

from arcring.bench.parity import tolerance_for
from arcring.bench.results import Measurement, agreement, mean, ratio
from arcring.bench.steppers import PlainStepper, dense_ring_passes, packed_passes, padded_passes, trainer_step
from arcring.bench.timing import OURS, Variant, time_variants
from arcring.bench.workload import CommonOptions, Workload, option_changes
from arcring.config.values import Values
from arcring.data.episodes import Episode
from arcring.runtime.world import Topology
from arcring.telemetry.machine import matmul_peak
from arcring.training.trainer import Trainer

PEAK_TRIES = 5
DRIFT = 30  # Each variant trains its own weights, so rounding grows from step to step.


@dataclass(frozen=True)
class Options(CommonOptions):
    """A training step without dropout. Without --config the model has one encoder and one decoder layer."""

    DEFAULTS: ClassVar[Values] = {"encoder_layers": 1, "decoder_layers": 1}

    against: tuple[Literal["padded", "dense-ring", "one-rank", "no-fsdp", "options", "compile"], ...] = (
        "padded",
        "dense-ring",
        "one-rank",
        "no-fsdp",
    )
    """Padded masked SDPA; a padded ring with dense masks; one rank; no FSDP; each memory option; --compile."""


def measure(options: Options, workload: Workload) -> Iterator[Measurement]:
    world, batches = workload.world, workload.batches(options.repeats)
    peak = _peak(workload)
    changes = option_changes(workload.settings) if "options" in options.against else {}
    if "compile" in options.against:
        changes["--compile"] = {"compile": True}
    trainers = {OURS: workload.trainer()} | {name: workload.trainer(**values) for name, values in changes.items()}
    variants = {name: Variant(partial(trainer_step, trainer)) for name, trainer in trainers.items()}
    timings = time_variants(world, variants | _baselines(options, workload), workload.shorter_half(batches[0]), batches)
    peak = max(peak, _peak(workload))

    ours, on_cpu = timings[OURS].seconds, world.device.type == "cpu"
    lengths = [workload.lengths(episodes) for episodes in batches]
    yield mean("seconds a step", ours)
    yield ratio("tokens a second", [sum(map(sum, each)) for each in lengths], ours)
    # Near 1 or above, one core cannot keep up with training, which then needs --data-workers.
    preparing = [_seconds_to_prepare(trainers[OURS], episodes) for episodes in batches]
    yield ratio("preparing a batch as a share of a step", preparing, ours)
    yield Measurement("final loss", timings[OURS].results[-1][0])
    yield Measurement("matrix-product peak of all ranks, GFLOP/s", peak / 1e9)
    flops = [workload.family.flops(each) for each in lengths]
    yield ratio("share of the peak", flops, ours, 1 / peak, at_least=0.5 if on_cpu else 0.4)
    for name, title, target in (
        ("padded", "speed against padded masked SDPA", 4),
        ("dense-ring", "speed against a padded ring with dense masks", 12),
        ("one-rank", "speed against one rank", 1.8),
    ):
        if name in timings:
            yield ratio(title, timings[name].seconds, ours, at_least=target if on_cpu and world.size == 2 else None)
    if "no-fsdp" in timings:
        yield ratio(
            "time against no FSDP and no offload", ours, timings["no-fsdp"].seconds, at_most=1.1 if on_cpu else None
        )
    for name in changes:
        yield ratio(f"time with {name}", timings[name].seconds, ours)
    errors = [
        abs(value / expected - 1)
        for each in timings.values()
        for step, our_step in zip(each.results, timings[OURS].results, strict=False)
        for value, expected in zip(step, our_step, strict=True)
    ]
    tolerance = min(0.1, DRIFT * tolerance_for(workload.settings, world.device))
    yield agreement(world, "largest difference in loss and gradient norm", errors, tolerance)


def _baselines(options: Options, workload: Workload) -> dict[str, Variant[list[Episode]]]:
    ways = {
        "padded": (padded_passes, False),
        "dense-ring": (dense_ring_passes, True),
        "one-rank": (partial(packed_passes, Topology()), False),
        "no-fsdp": (partial(packed_passes, workload.topology), True),
    }
    return {
        name: Variant(PlainStepper(workload, passes, together), alone=not together, all_cores=name == "padded")  # type: ignore[arg-type]
        for name, (passes, together) in ways.items()
        if name in options.against
    }


def _seconds_to_prepare(trainer: Trainer, episodes: list[Episode]) -> float:
    start = time.perf_counter()
    trainer.prepare(episodes)
    return max(trainer.world.gather(time.perf_counter() - start))


def _peak(workload: Workload) -> float:
    """All ranks multiply at once, as they do in a step. The best of a few tries counts."""
    return max(
        sum(workload.world.gather(matmul_peak(workload.world.device, workload.dtype))) for _ in range(PEAK_TRIES)
    )
