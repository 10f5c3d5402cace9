"""A stop on simulated GPUs, in a step that never ends."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import torch.nn.functional as F

CALLS = count(1)


def endless_third_loss(logits, targets, tokens):
    if next(CALLS) == 3:
        os.kill(os.getpid(), signal.SIGTERM)
        while True:
            time.sleep(0.01)
    return {"cross_entropy": F.cross_entropy(logits, targets, reduction="none")}


def test_the_last_finished_step_is_saved_without_nccl(tmp_path):
    from tests.runs.jobs import PATIENCE, ending, saved_steps, tiny_flags  # The simulated job imports this module too.
    from tests.training.operations import stuck

    run = tmp_path / "run"
    flags = [*tiny_flags(tmp_path), "--device", "auto", "--data-workers", "0", "--out-dir", str(run)]
    flags += ["--loss", f"{__name__}:endless_third_loss"]
    program = [sys.executable, "-m", "tests.cuda.job", tmp_path, json.dumps({"stop": [2, False, " ".join(flags)]})]
    subprocess.run(program, cwd=Path(__file__).parents[2], check=True, timeout=PATIENCE)
    assert ending(run) == ("preempted", 2) and saved_steps(run) == [2]
    ranks = pickle.loads((tmp_path / "stop.pickle").read_bytes())
    assert stuck([rank["events"] for rank in ranks]) == {}
    assert all("'meta'" in str(rank["events"]) and "'meta'" not in str(rank["watcher_events"]) for rank in ranks)
