"""Check a cluster, or an optimisation, against the plain reference.

torchrun --nproc-per-node 8 -m arcring parity --config gpu --dump here.safetensors
arcring parity --compare here.safetensors there.safetensors
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tyro

from arcring.bench.parity import Tensors, compare_dumps, compare_steps, differences, tolerance_for, write_dump
from arcring.bench.workload import new_setup, refuse_flags_of_runs, restore_signals
from arcring.config.request import PRESETS, Request
from arcring.config.settings import require
from arcring.errors import ArcringError, UserError
from arcring.files import user_path
from arcring.inference.command import code_files, model_files
from arcring.outputs import check_output
from arcring.runtime.program import is_main_process, run_program
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import Topology, join_world
from arcring.tasks.sources import source_reads
from arcring.telemetry.console import configure_logging
from arcring.training.setup import Setup

ROUNDING = 1e-6


@dataclass(frozen=True)
class Options:
    """Run a few steps without dropout, on the launched ranks and on a plain unsharded CPU model with padded batches.

    Prints the largest difference in the loss and in each parameter's raw gradient, as a share of its largest value, and
    exits with status 1 beyond the tolerance, or if the decoder sees the future. All other flags, such as --config and
    --model-class, are those of `arcring train`.
    """

    steps: int = 3
    """Optimizer steps to compare, each of at most two micro-batches."""
    tolerance: float | None = None
    """The largest difference that passes. The default is 1e-4 in float32, 1e-2 with TF32 and 1e-1 in bfloat16."""
    dump: str | None = None
    """Also write the launched ranks' losses and gradients to this safetensors file."""
    compare: tuple[str, str] | None = None
    """Run nothing, and compare two dumps."""
    json: bool = False
    """Print one JSON object."""

    def __post_init__(self) -> None:
        require(self, "steps", 1)
        require(self, "tolerance", 0)


def main(argv: Sequence[str]) -> None:
    run_program(partial(_run, argv))


def _run(argv: Sequence[str], _stop_signal: StopSignal) -> None:
    restore_signals()
    options, rest = tyro.cli(
        Options, prog="arcring parity", args=argv, return_unknown_args=True, console_outputs=is_main_process()
    )
    configure_logging(is_main_process() and not options.json)
    look_ahead = None
    if options.compare is None:
        found, tolerance, look_ahead = _launch(options, Request.parse(rest, quiet=not is_main_process()))
    elif rest or options.dump:
        raise UserError(f"--compare runs nothing, so {rest[0] if rest else '--dump'} has no effect. Leave it out.")
    else:
        found, tolerance = compare_dumps(*map(user_path, options.compare))
    if is_main_process():
        _report(found, tolerance if options.tolerance is None else options.tolerance, look_ahead, options.json)


def _launch(options: Options, request: Request) -> tuple[dict[str, float], float, float]:
    launch, dump, look_ahead = request.launch, user_path(options.dump) if options.dump else None, 0.0
    refuse_flags_of_runs(launch)
    found: dict[str, float] = {}
    kept: Tensors = {}
    with join_world(launch.device, launch.timeout, launch.threads) as world:
        topology = Topology.connect(world, launch.ring_size, launch.layout)
        setup = new_setup(request, world)
        if dump:
            world.on_main(lambda: _check_dump(dump, setup))
        for ours, plain, moved in compare_steps(setup, world, topology, options.steps):
            found |= differences(ours, plain)
            look_ahead = max(look_ahead, moved)
            kept |= ours if dump else {}
    tolerance = tolerance_for(setup.record.settings, world.device)
    if dump and world.is_main:
        write_dump(dump, kept, tolerance)
    return found, tolerance, look_ahead


def _check_dump(path: Path, setup: Setup) -> None:
    settings = setup.record.settings
    launch, sources = settings.launch, [*settings.data.train_data, *(each.source for each in setup.eval_sets)]
    inputs = [
        *([] if launch.config is None or launch.config in PRESETS else [user_path(launch.config)]),
        *model_files(filter(None, [launch.init_from])),
        *code_files(settings.model.model_class, settings.episodes.augment, settings.training.loss),
    ]
    check_output("--dump", path, inputs, lambda path: any(source_reads(source, path) for source in sources))


def _report(found: dict[str, float], tolerance: float, look_ahead: float | None, as_json: bool) -> None:
    largest = {"loss": 0.0}
    for key, value in found.items():
        name = key.partition("/")[2]
        largest[name] = max(value, largest.get(name, 0.0))
    worst = max(largest, key=largest.__getitem__)
    sees_future = None if look_ahead is None else look_ahead > ROUNDING
    passed = largest[worst] <= tolerance and not sees_future
    if as_json:
        finite = {name: value if math.isfinite(value) else None for name, value in largest.items()}
        loss = finite.pop("loss")
        verdict = {"format": 1, "passed": passed, "sees_future": sees_future, "tolerance": tolerance}
        print(json.dumps(verdict | {"loss": loss, "gradients": finite}))
    else:
        width = max(map(len, largest))
        for name, value in largest.items():
            print(f"{name:<{width}}  {value:8.1e}{'' if value <= tolerance else '  too large'}")
    summary = f"the largest difference is {largest[worst]:.1e}, in {worst}, and the tolerance is {tolerance:g}"
    if sees_future:
        raise ArcringError(
            f"the decoder sees the future: its logits move by {look_ahead:.1e} of their size when later tokens change. "
            "Only attention.decoder, which is causal, may mix decoder tokens."
        )
    if not passed:
        raise ArcringError(
            f"no parity: {summary}. To find the cause, try --precision float32 --no-tf32, then --ring-size 1. "
            "A model of your own must mix tokens only through the attention functions that it is given."
        )
    if not as_json:
        print(f"Parity holds: {summary}." + ("" if sees_future is None else " The decoder does not see the future."))
