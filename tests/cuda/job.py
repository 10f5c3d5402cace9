"""Run `arcring.train` on simulated GPUs, and pickle what each rank did to FOLDER/NAME.pickle.

    python -m tests.cuda.job FOLDER '{"NAME": [RANKS, IN_TURN, "FLAGS"], ...}'

NCCL is always torch's `fake` backend.
"""

import gc
import json
import multiprocessing
import os
import pickle
import socket
import sys
import traceback
from contextlib import closing
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist

from tests.cuda.device import GPUS_PER_NODE, GpuMode, gpu
from tests.cuda.patches import install


def observe(work):
    gpu.__init__()
    with GpuMode():
        work()
    return {
        "events": gpu.recorders[True].events,
        "background_events": gpu.recorders[False].events,
        "watcher_events": gpu.recorders[None].events,
        "waits": gpu.steps,
        "kernels": gpu.kernels,
        "captures": gpu.captures,
        "compilations": gpu.compilations,
    }


def run_together(flags, ranks, folder):
    """The whole program, with a process for each rank. gloo is real, so they save and generate answers together."""
    from arcring.train import main

    if ranks == 1:  # In this process, so that later jobs inherit what it compiles.
        torch._dynamo.reset()
        return [observe(partial(main, flags))]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def rank_main(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % GPUS_PER_NODE), WORLD_SIZE=str(ranks))
        os.environ.update(LOCAL_WORLD_SIZE=str(GPUS_PER_NODE), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(TORCHELASTIC_RUN_ID="simulated")  # A rank that sees this dies with its launcher.
        try:
            (folder / f"rank{rank}").write_bytes(pickle.dumps(observe(partial(main, flags))))
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    processes = [multiprocessing.get_context("fork").Process(target=rank_main, args=[rank]) for rank in range(ranks)]
    gc.freeze()  # Or collecting would copy all the memory that the ranks share.
    try:
        for process in processes:
            process.start()
        while not any(process.exitcode for process in processes):
            if not (running := [process.sentinel for process in processes if process.is_alive()]):
                break
            wait(running)
        assert not any(process.exitcode for process in processes), "a rank failed"
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(ranks)]


def run_in_turn(flags, ranks):
    """The training loop of one rank after another, in this process. That takes a fraction of the time and memory.

    gloo is fake too. So no checkpoint is written and no answer is generated, neither of which uses NCCL.
    """
    from arcring.config.request import Request
    from arcring.runtime.stopping import Watcher
    from arcring.runtime.world import Topology, World
    from arcring.training.run import Run, train
    from arcring.training.setup import prepare

    class LoneWorld(World):
        def gather(self, value):
            return [value] * self.size

        def on_main(self, action):
            return action()

    def rank_main(rank):
        dist.init_process_group("cpu:fake,meta:fake", store=dist.HashStore(), rank=rank, world_size=ranks)
        groups = {"control": dist.new_group(), "group": dist.new_group()}
        world = LoneWorld(torch.device("meta", 0), rank, ranks, GPUS_PER_NODE, **groups)
        topology = Topology.connect(world, request.launch.ring_size, request.launch.layout)
        saver = Mock(failed=False)
        run = Run(prepare(request, None, None), run_dir, world, topology, Watcher(world, None), saver, None)
        with closing(run.reporter):
            train(run)
        dist.destroy_process_group()
        sys.excepthook = sys.__excepthook__  # torch adds a prefix to tracebacks for each rank.

    request, new_group = Request.parse([*flags, "--test-epochs", "0"]), dist.new_group
    (run_dir := Path(request.launch.out_dir)).mkdir(parents=True)
    with patch.object(dist, "new_group", lambda **_: new_group()):
        return [observe(partial(rank_main, rank)) for rank in range(ranks)]


if __name__ == "__main__":
    install()
    folder = Path(sys.argv[1])
    for name, (ranks, in_turn, flags) in json.loads(sys.argv[2]).items():
        start = sum(os.times()[:4])
        results = run_in_turn(flags.split(), ranks) if in_turn else run_together(flags.split(), ranks, folder)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(results))
        print(f"{name}: {sum(os.times()[:4]) - start:.0f} CPU-seconds", flush=True)
