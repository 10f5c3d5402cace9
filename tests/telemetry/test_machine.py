import sys
import time

import pytest
import torch

from arcring.telemetry.machine import PhaseTimer, matmul_peak, read_machine
from arcring.training.capacity import resident_bytes

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
@pytest.mark.parametrize("device", DEVICES)
def test_memory_figures_follow_an_allocation(device):
    field = "memory_resident" if device == "cpu" else "memory_allocated"
    resident_bytes()  # Or the block could reuse memory that earlier tests have freed.
    before = read_machine(torch.device(device))
    block = torch.ones(128 << 20, dtype=torch.uint8, device=device)
    during = read_machine(torch.device(device))
    assert during[field] - before[field] == pytest.approx(block.numel(), rel=0.2)
    assert during["memory_peak"] >= during[field]


def test_a_gauge_that_a_gpu_lacks_is_left_out(monkeypatch):
    def no_gauge(device):
        raise RuntimeError("not supported")

    monkeypatch.setattr(torch.cuda, "memory_stats", lambda device: {"inactive_split_bytes.all.current": 5})
    monkeypatch.setattr(torch.cuda, "utilization", lambda device: [3, 90][device.index])
    monkeypatch.setattr(torch.cuda, "power_draw", no_gauge)
    figures = read_machine(torch.device("cuda:1"))
    assert (figures["gpu_use"], figures["memory_fragmented"]) == (0.9, 5)
    assert "gpu_power_w" not in figures


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_measuring_the_peak_is_quick_and_leaves_the_random_state_alone(device, dtype):
    state, start = torch.get_rng_state(), time.thread_time()
    assert 1e7 < matmul_peak(torch.device(device), dtype) < 1e16
    assert time.thread_time() - start < 2
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("device", DEVICES)
def test_phases_add_up_until_they_are_taken(device):
    timer, start = PhaseTimer(torch.device(device)), time.perf_counter()
    for name in ("forward", "backward", "forward"):
        with timer(name):
            time.sleep(0.02)
    if device == "cuda":
        torch.cuda.synchronize()
    taken = timer.take()
    assert taken["time_forward"] > 0.03 and taken["time_backward"] > 0.015
    assert sum(taken.values()) <= time.perf_counter() - start
    assert timer.take() == {}
