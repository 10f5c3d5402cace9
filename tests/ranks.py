"""Run a function on real ranks."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

# Forking from a server that has imported torch starts a rank in milliseconds, not seconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"])


def run_ranks(function, world_size, *args, timeout=180):
    """Call the module-level `function(*args)` on each rank of a gloo group, and return the results by rank."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            CONTEXT.Process(target=_rank_main, args=(function, args, rank, world_size, folder, timeout))
            for rank in range(world_size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            while running := [process.sentinel for process in ranks if process.is_alive()]:
                if any(process.exitcode for process in ranks):
                    break
                assert wait(running, deadline - time.monotonic()), f"ranks still running after {timeout} s"
        finally:
            for process in ranks:
                process.kill()
                process.join()
        errors = [f"{path.stem}:\n{path.read_text()}" for path in sorted(folder.glob("*.error"))]
        assert not errors, "\n".join(errors)
        assert [process.exitcode for process in ranks] == [0] * world_size
        return [pickle.loads((folder / f"rank{rank}.result").read_bytes()) for rank in range(world_size)]


def _rank_main(function, args, rank, world_size, folder, timeout):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size)
    )
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            "gloo", f"file://{folder}/store", rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout)
        )
        (folder / f"rank{rank}.result").write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
    except BaseException:
        (folder / f"rank{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)
