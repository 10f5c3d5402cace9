"""The GPU presets on simulated GPUs: steps at their own widths and batches, a save, a validation and an evaluation.

By default each stack has one layer. `pytest tests/cuda -o full_depth=true -s` keeps all layers, adds more jobs, and
prints what each job did. Its job of 64 processes keeps one layer, and still needs about 6 GB of memory.
"""

import copy
import json
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.pretrained.models import save_model
from tests.training.operations import Splits, stuck

ROOT = Path(__file__).parents[2]
ONE_LAYER = "--encoder-layers 1 --decoder-layers 1"
# A simulated GPU makes every token certain, so a search would follow them all.
FINETUNE = "--batch-size 4 --max-side 6 --views 2 --search-threshold none --optimizer muon --no-compile"


class Job(NamedTuple):
    preset: str
    ranks: int
    steps: int
    flags: str = ""
    resumes: str | None = None
    in_turn: bool = False
    only_at_full_depth: bool = False
    pretrained: str | None = None
    """The kind of a small random model that stands in for the preset's."""


JOBS = {
    "gpu-20": Job("gpu-20", 1, 2),
    "gpu-20 resumed": Job("gpu-20", 1, 4, "--cpu-offload --precision float32 --no-compile", resumes="gpu-20"),
    "arc2": Job("arc2", 1, 2),  # The jobs below inherit its compiled graphs.
    "arc2 on 8": Job("arc2", 8, 2),
    "arc2 on 8 with offload": Job("arc2", 8, 2, "--cpu-offload", only_at_full_depth=True),
    "gpu on 8": Job("gpu", 8, 2, only_at_full_depth=True),
    "gpu on 8 with offload": Job("gpu", 8, 2, "--cpu-offload"),
    # Before the jobs that run in turn, which leave this process large.
    "arc2 on 64 processes": Job("arc2", 64, 2, ONE_LAYER, only_at_full_depth=True),
    "llama": Job("finetune", 1, 2, f"{FINETUNE} --ring-size 1 --lora-rank 4", pretrained="llama"),
    "llama on 4": Job("finetune", 4, 2, FINETUNE, in_turn=True, pretrained="llama"),
    "t5 on 4": Job("finetune", 4, 2, FINETUNE, in_turn=True, pretrained="t5"),
    "arc2 on 64": Job("arc2", 64, 2, in_turn=True),
    "gpu on 64 with offload": Job("gpu", 64, 2, "--cpu-offload", in_turn=True, only_at_full_depth=True),
}


def pytest_generate_tests(metafunc):
    full_depth = metafunc.config.getini("full_depth")
    names = [name for name, job in JOBS.items() if full_depth or not job.only_at_full_depth]
    metafunc.parametrize("name", ["arc2 on 64"] if "fault" in metafunc.fixturenames else names)


def needed_jobs(request):
    """Those of the selected tests, and those that they resume or take compiled graphs from."""
    names = {item.callspec.params["name"] for item in request.session.items if item.path == request.path}
    names |= {"arc2" if JOBS[name].ranks > 4 else JOBS[name].resumes for name in names}
    return [name for name in JOBS if name in names]


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """A function from a job's name to what each of its ranks did."""
    folder, commands = tmp_path_factory.mktemp("cuda"), {}
    for split in "train", "eval":  # The same tasks, in a form that each of 64 ranks opens at once.
        pack = ["-m", "arcring", "data", f"arc2:{split}", "--pack", folder / f"{split}.pack"]
        subprocess.run([sys.executable, *pack], check=True, capture_output=True)
    for name in needed_jobs(request):
        job, run = JOBS[name], folder / "runs" / (JOBS[name].resumes or name).replace(" ", "-")
        flags = f"--config {job.preset} --steps {job.steps} --eval-max-tasks 2 --out-dir {run} --threads 1 {job.flags}"
        flags += " --task-networks 0"  # They run on the CPU, where the simulation leaves initial weights undrawn.
        if job.ranks > 1:
            flags += " --data-workers 0"
        if job.preset == "arc2":
            flags += f" --train-data {folder}/train.pack --eval-data {folder}/eval.pack"
        if job.pretrained:
            flags += " --train-data arc1:train@max_side=6 --eval-data arc1:eval@max_side=6"
            flags += f" --pretrained {save_model(folder / job.pretrained, job.pretrained, torch.bfloat16)}"
        elif not request.config.getini("full_depth"):
            flags += f" {ONE_LAYER}"
        commands[name] = job.ranks, job.in_turn, flags
    program = [sys.executable, "-m", "tests.cuda.job", folder, json.dumps(commands)]
    log = subprocess.run(program, cwd=ROOT, stderr=subprocess.PIPE, text=True, timeout=3600).stderr
    shutil.rmtree(folder / "runs", ignore_errors=True)

    def load(name):
        assert (folder / f"{name}.pickle").exists(), log[-10_000:]
        return pickle.loads((folder / f"{name}.pickle").read_bytes())

    return load


def operations(rank):
    """The names of what a rank sent over NCCL."""
    parts = [part for event in rank["events"] for part in (event if isinstance(event, list) else [event])]
    return {part[0] if isinstance(part[0], str) else part[2] for part in parts if "'cpu'" not in str(part[3])}


def test_every_operation_pairs_up(results, name):
    ranks, job = results(name), JOBS[name]
    print(f"\n{name}: {sum(len(rank['events']) for rank in ranks)} operations, {sorted(operations(ranks[0]))}")
    assert stuck([rank["events"] for rank in ranks]) == {}
    assert stuck([rank["background_events"] for rank in ranks]) == {}
    if job.ranks > 1:
        ring = {"send", "recv_"} if job.preset != "gpu" else set()
        assert all(
            operations(rank) >= {"_allgather_base_", "_reduce_scatter_base_", "alltoall_base_"} for rank in ranks
        )
        assert all(operations(rank) >= ring for rank in ranks)


def last(events, wanted):
    return max(place for place, event in enumerate(events) if wanted(event))


def lose_a_send(events):
    batch = events[last(events, lambda event: isinstance(event, list) and event and event[-1][0] == "send")]
    batch.pop()


def swap_fsdp_and_the_ring(events):
    ring = last(events, lambda event: isinstance(event, list) and event)
    fsdp = last(events[:ring], lambda event: "_reduce_scatter_base_" in event)
    events.insert(fsdp, events.pop(ring))


def move_an_element_between_splits(events):
    place = last(events, lambda event: isinstance(event, tuple) and isinstance(event[3], Splits))
    *head, splits = events[place]
    events[place] = *head, splits._replace(sent=(splits.sent[0] + 1, splits.sent[1] - 1, *splits.sent[2:]))


def connect_a_group_late(events):
    first = next(place for place, event in enumerate(events) if "connect" in event)
    events.insert(last(events, lambda event: isinstance(event, list)), events.pop(first))


@pytest.mark.parametrize(
    "fault", [lose_a_send, swap_fsdp_and_the_ring, move_an_element_between_splits, connect_a_group_late]
)
def test_a_fault_on_one_of_64_ranks_is_found(results, name, fault):
    events = [rank["events"] for rank in results(name)]
    events[37] = copy.deepcopy(events[37])
    fault(events[37])
    assert stuck(events)


def test_a_step_waits_for_the_gpu_once_unless_it_offloads(results, name):
    ranks = results(name)
    steps = [waits for rank in ranks for waits in rank["waits"][1:-1]]  # The ends hold start-up, saving and evaluation.
    print(f"\n{name}: {dict(Counter(max(steps, key=len)))}")
    if "--cpu-offload" not in JOBS[name].flags:
        assert {len(waits) for waits in steps} == {1}, max(steps, key=len)
        return
    for waits in steps:  # FSDP waits for the gradients to reach the host, and Muon's matrices go to the GPU and back.
        assert len([wait for wait in waits if "fsdp" not in wait and "muon.py" not in wait]) <= 1, waits


def test_the_cuda_branches_are_taken(results, name):
    ranks, flags = results(name), JOBS[name].flags
    kernels = set().union(*(rank["kernels"] for rank in ranks))
    attention, dtype = ("efficient", "torch.float32") if "float32" in flags else ("flash", "torch.bfloat16")
    expected = {f"_{attention}_attention_forward", f"_{attention}_attention_backward", "baddbmm"}  # The last is Muon's.
    assert kernels >= {(kernel, dtype) for kernel in expected} | {("pinned upload", None)}
    assert not any("embedding_bag" in kernel for kernel, _ in kernels)
    assert (("_fused_adamw_", "torch.float32") in kernels) == ("--cpu-offload" not in flags)
    captures, compilations = (max(rank[key] for rank in ranks) for key in ("captures", "compilations"))
    print(f"\n{name}: at most {captures} CUDA graphs and {compilations} new compiled graphs on a rank")
    assert bool(captures) != JOBS[name].in_turn
    if JOBS[name].ranks == 1:
        assert bool(compilations) == ("--no-compile" not in flags)
