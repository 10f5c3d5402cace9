"""Measure speed and memory against baselines.

arcring bench step
torchrun --nproc-per-node 8 -m arcring bench step --config gpu --json
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch
import tyro

from arcring.bench import attention, checkpoint, data, generate, memory, search, step
from arcring.bench.measurement import Measurement
from arcring.bench.workload import CommonOptions, Workload, refuse_flags_of_runs, restore_signals
from arcring.config.request import Request, parse_flags
from arcring.errors import UserError
from arcring.runtime.device import choose_device
from arcring.runtime.program import is_main_process, run_program
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import Topology, join_world
from arcring.telemetry.console import configure_logging

FORMAT = 1
BENCHMARKS = {
    "attention": attention,
    "step": step,
    "generate": generate,
    "search": search,
    "memory": memory,
    "checkpoint": checkpoint,
    "data": data,
}


def main(argv: Sequence[str]) -> None:
    run_program(partial(_run, argv))


def _run(argv: Sequence[str], _stop_signal: StopSignal) -> None:
    restore_signals()
    name, *arguments = argv or ["--help"]
    if name in ("-h", "--help"):
        print("usage: arcring bench NAME [--help] [its flags] [flags of arcring train, such as --config]\n")
        print("\n".join(f"  {name:<12}{module.Options.__doc__}" for name, module in BENCHMARKS.items()))
        return
    if name not in BENCHMARKS:
        raise UserError(f"there is no benchmark {name!r}. Choose from {', '.join(BENCHMARKS)}.")
    if name == "search":
        _measure_search(arguments)
        return
    options, request = _parse(name, arguments)
    if "WORLD_SIZE" in os.environ:
        if options.ranks not in (None, int(os.environ["WORLD_SIZE"])):
            raise UserError(f"this benchmark has --ranks {options.ranks}, but torchrun started another number.")
    elif (ranks := options.ranks or _default_ranks(request)) > 1:
        os._exit(_run_on_ranks(["bench", *argv], ranks))  # The ranks have said all, and their status stands.
    configure_logging(is_main_process() and not options.json)
    _measure(name, BENCHMARKS[name], options, request)


def _parse(name: str, arguments: Sequence[str]) -> tuple[CommonOptions, Request]:
    options, rest = tyro.cli(
        BENCHMARKS[name].Options,
        prog=f"arcring bench {name}",
        args=arguments,
        return_unknown_args=True,
        console_outputs=is_main_process(),
    )
    request = Request.parse(rest, quiet=not is_main_process())
    refuse_flags_of_runs(request.launch)
    if request.config is None and request.flags.get("init_from") is None:
        request = replace(request, config_values=options.DEFAULTS)
    return options, request


def _default_ranks(request: Request) -> int:
    on_gpu = choose_device(request.launch.device).type == "cuda"
    return torch.cuda.device_count() if on_gpu else 2


def _run_on_ranks(arguments: Sequence[str], ranks: int) -> int:
    """Run `arcring ARGUMENTS` on ranks of this machine. Unlike torchrun, this returns a failed rank's exit status."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    environment["TORCHELASTIC_RUN_ID"] = "bench"  # A rank that sees this dies with its launcher.
    processes = []
    for rank in range(ranks):
        names = {name: str(value) for name, value in (environment | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        processes.append(subprocess.Popen([sys.executable, "-m", "arcring", *arguments], env=os.environ | names))
    try:
        while True:
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses:
                status = next(filter(None, statuses), 0)
                return status if status >= 0 else 128 - status
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _measure(name: str, benchmark: ModuleType, options: CommonOptions, request: Request) -> None:
    launch = request.launch
    with join_world(launch.device, launch.timeout, launch.threads) as world:
        workload = Workload(request, world, Topology.connect(world, launch.ring_size, launch.layout))
        workload.family.prepare_device(world.device)
        results: list[Measurement] = list(benchmark.measure(options, workload))
    if not world.is_main:
        return
    about = workload.describe() | {"repeats": options.repeats}
    if benchmark is data:
        about["tokens_per_s"] = round(results[0].value)
    _print(name, about, results, options.json)


def _measure_search(arguments: Sequence[str]) -> None:
    """It takes the flags of `arcring solve`, and not those of `arcring train`."""
    options = parse_flags(search.Options, "bench search", arguments, quiet=not is_main_process())
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("each rank searches alone, so this benchmark runs on one. Start it without torchrun.")
    configure_logging(not options.json)
    with join_world(options.device, threads=options.threads) as world:
        about, results = search.measure(options, options.changes(arguments), world)
    _print("search", about, results, options.json)


def _print(name: str, about: dict[str, object], results: Sequence[Measurement], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"format": FORMAT, "benchmark": name, **about, "figures": [f._asdict() for f in results]}))
    else:
        print(", ".join(f"{key.replace('_', ' ')} {each}" for key, each in about.items() if not isinstance(each, dict)))
        width = max(len(figure.name) for figure in results)
        print("\n".join(figure.describe(width) for figure in results))
