"""`arcring.fit` is the program as a function, and leaves its process as it found it."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import arcring
from arcring.config.request import Request
from arcring.config.settings import SpeedSettings
from arcring.runtime.device import configure_arithmetic, preserved_process
from arcring.training import job
from arcring.training.run import Run
from tests.launch.commands import ENV, ROOT, free_port
from tests.ranks import run_ranks
from tests.runs.jobs import PATIENCE, assert_same_run, ending, read_json, saved_steps, wait_until, write_tasks


@pytest.fixture
def settings(standard):
    return Request.parse(list(map(str, standard))).flags


def process_state():
    package = logging.getLogger("arcring")
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "groups": set(dist.distributed_c10d._world.pg_map),
        "logging": (list(package.handlers), package.level, package.propagate, list(logging.root.handlers)),
        "environment": dict(os.environ),
        "excepthook": sys.excepthook,
        "threads": set(threading.enumerate()),
        "torch threads": torch.get_num_threads(),
        "generator": torch.get_rng_state().tolist(),
        "dtype": torch.get_default_dtype(),
        "denormal": (torch.tensor(1e-40, dtype=torch.float32) * 1).item(),
        "tf32": (torch.backends.cuda.matmul.allow_tf32, torch.backends.cuda.matmul.fp32_precision),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def in_micro_batch(monkeypatch, number, action):
    original, calls = Run.accumulate, []

    def accumulate(*args):
        calls.append(None)
        if len(calls) == number:
            action()
        original(*args)

    monkeypatch.setattr(Run, "accumulate", accumulate)


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.5)  # The main thread must get to its handler.


def test_an_interrupted_fit_resumes_to_the_programs_run(settings, unbroken, run, monkeypatch):
    before = process_state()
    in_micro_batch(monkeypatch, 2, interrupt)
    stopped = arcring.fit(**settings, out_dir=run)
    assert (stopped.state, stopped.step) == ending(run) == ("stopped", saved_steps(run)[-1]) and not stopped.scores
    with torch.no_grad(), torch.autocast("cpu"):
        result = arcring.fit(**settings, out_dir=run)
    assert (result.state, result.step, result.run_dir) == ("finished", 7, run)
    assert result.scores == {"eval": read_json(run / "results/eval/scores.json")}
    assert_same_run(run, unbroken)
    assert arcring.fit(**settings, out_dir=run) == result
    assert arcring.fit(eval_only=True, out_dir=str(run), threads=2).scores["eval"]["step"] == 7
    assert process_state() == before and not list(run.glob(".lock*"))


def test_a_second_interrupt_raises_and_the_run_is_still_saved(settings, run, monkeypatch):
    before = process_state()
    monkeypatch.setattr(job, "SECONDS_BETWEEN_INTERRUPTS", 0.2)
    in_micro_batch(monkeypatch, 2, lambda: (interrupt(), interrupt()))
    with pytest.raises(KeyboardInterrupt):
        arcring.fit(**settings, out_dir=run)
    wait_until(lambda: set(threading.enumerate()) == before["threads"], "the job's end")
    assert ending(run) == ("stopped", 2) and process_state() == before


def test_errors_are_raised_and_change_nothing(settings, run, monkeypatch):
    before = process_state()
    with pytest.raises(arcring.UserError, match="Did you mean 'dropout'"):
        arcring.fit(dropuot=0.1)
    with pytest.raises(arcring.UserError, match="is a URL"):
        arcring.fit(**settings, out_dir=Path("gs://bucket/run"))
    with pytest.raises(arcring.UserError, match="missing"):
        arcring.fit(**settings | {"train_data": [run / "missing"]}, out_dir=run)
    for thrown, raised in [(MemoryError(), arcring.ArcringError), (ZeroDivisionError(), ZeroDivisionError)]:
        with monkeypatch.context() as patch, pytest.raises(raised):
            in_micro_batch(patch, 2, lambda thrown=thrown: (_ for _ in ()).throw(thrown))
            arcring.fit(**settings, out_dir=run)
        assert ending(run)[0] == "failed" and not list(run.glob(".lock*"))
    assert process_state() == before


def test_a_sweep_in_threads_leaks_nothing(settings, tmp_path):
    def fit(number):
        changes = {"steps": 1, "width": 16 + 8 * number, "data_workers": number % 2, "test_epochs": 0}
        return arcring.fit(**settings | changes, out_dir=tmp_path / str(number)).state

    def held():
        return {name: len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")}  # noqa: PTH208

    assert [fit(0), fit(1)] == ["finished"] * 2
    before, first = process_state(), held()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fit, range(2, 6))) == ["finished"] * 4
    assert process_state() == before
    # A joined thread stays in /proc until the kernel has ended it.
    wait_until(lambda: all(count <= first[name] + 2 for name, count in held().items()), "threads and files to go")


def test_the_switches_for_a_gpu_are_put_back():
    before = process_state()
    with ThreadPoolExecutor(1) as pool, preserved_process():
        pool.submit(configure_arithmetic, SpeedSettings(deterministic=True), torch.device("cuda")).result()
        assert torch.backends.cuda.matmul.allow_tf32 and torch.are_deterministic_algorithms_enabled()
    assert process_state() == before


def test_the_manuals_sweep_runs(tmp_path, monkeypatch):
    write_tasks(tmp_path / "my-tasks", 2, 0)
    monkeypatch.chdir(tmp_path)
    exec((ROOT / "docs/python.md").read_text().split("```python")[1].partition("```")[0], {})
    assert [ending(run) for run in tmp_path.glob("runs/*")] == [("finished", 4)] * 2


def fails_on_rank_1(logits, targets, tokens):
    if dist.get_rank() == 1:
        raise ZeroDivisionError
    return {"cross_entropy": torch.nn.functional.cross_entropy(logits, targets, reduction="none")}


def fit_in_own_group(settings):
    before, began = process_state(), time.monotonic()
    for ring_size in (1, 2):
        failing = {"loss": fails_on_rank_1, "ring_size": ring_size, "out_dir": f"{settings['out_dir']}{ring_size}"}
        with pytest.raises(ZeroDivisionError if dist.get_rank() else arcring.ArcringError) as raised:
            arcring.fit(**settings | failing)
        assert dist.get_rank() or "rank 1 failed with ZeroDivisionError" in str(raised.value)
    assert time.monotonic() - began < 100  # Far less than the timeout, even on a busy machine.
    results = [arcring.fit(**settings | {"steps": steps}) for steps in (3, 7)]
    total = torch.ones(1)
    dist.all_reduce(total)
    assert (now := process_state()) == before and total == 2, {key: now[key] for key in now if now[key] != before[key]}
    return results


def test_fit_uses_the_callers_process_group_and_goes_on_after_a_failure_on_one_rank(settings, run):
    first, second = run_ranks(fit_in_own_group, 2, settings | {"out_dir": run})
    assert first == second and [(each.state, each.step) for each in first] == [("finished", 3), ("finished", 7)]
    assert read_json(run / "latest/manifest.json")["files"].keys() >= {"__0_0.distcp", "__1_0.distcp"}


SWEEP = """
import os, arcring, pytest, torch.distributed as dist
from tests.runs.jobs import Before
settings = {settings!r}
with pytest.raises(arcring.UserError):
    arcring.fit(**settings, ring_size=3, out_dir="refused")
Before("torch:Tensor.backward", 2, bytearray, (1 << 60,), rank=1)(int(os.environ["RANK"]))
with pytest.raises(arcring.ArcringError, match="out of memory"):
    arcring.fit(**settings, out_dir="a")
for name in "ab":
    assert arcring.fit(**settings, out_dir=name).scores["eval"]["step"] == 7 and not dist.is_initialized()
"""


def test_several_fits_in_a_row_under_torchrun_also_after_errors(settings, unbroken_pair, tmp_path):
    (tmp_path / "sweep.py").write_text(SWEEP.format(settings=settings))
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = ["torchrun", "--nproc-per-node", "2", *address, "sweep.py"]
    subprocess.run(command, cwd=tmp_path, env=ENV | {"PYTHONPATH": str(ROOT)}, check=True, timeout=PATIENCE)
    for name in "ab":
        assert_same_run(tmp_path / name, unbroken_pair)


UNGUARDED = """
import arcring, pytest
class Mine(arcring.Transformer): ...
settings = {settings!r} | dict(steps=1, test_epochs=0)
assert arcring.fit(**settings, model_class="script:Mine", out_dir=__name__).state == "finished"
if __name__ == "__main__":
    with pytest.raises(arcring.UserError, match="if __name__"):
        arcring.fit(**settings, model_class="script:DefinedLater", out_dir="later")
    import script
"""


def test_a_script_without_a_main_guard_may_name_its_own_class(settings, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED.format(settings=settings))
    env = ENV | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=env, check=True, timeout=PATIENCE)
    assert ending(tmp_path / "__main__") == ending(tmp_path / "script") == ("finished", 1)
