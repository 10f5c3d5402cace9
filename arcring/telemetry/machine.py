"""Readings of the machine: memory, GPU use, peak speed, and time by phase."""

import contextlib
import functools
import re
import resource
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

import torch

_CUDA_MEMORY = {
    "memory_allocated": "allocated_bytes.all.current",
    "memory_peak": "allocated_bytes.all.peak",
    "memory_reserved": "reserved_bytes.all.current",
    "memory_fragmented": "inactive_split_bytes.all.current",
}


def read_machine(device: torch.device) -> dict[str, float]:
    """This rank's memory in bytes and, with nvidia-ml-py, its GPU's use and power. Never waits for the device."""
    readings = _process_memory()
    if device.type == "cuda":
        statistics = torch.cuda.memory_stats(device)
        readings |= {name: statistics.get(key, 0) for name, key in _CUDA_MEMORY.items()}
        readings |= _gpu_gauges(device, int(time.monotonic()))
    return readings


def _process_memory() -> dict[str, float]:
    with contextlib.suppress(OSError, KeyError):
        kib = dict(re.findall(rb"(Vm\w+):\s+(\d+)", Path("/proc/self/status").read_bytes()))
        return {"memory_resident": 1024 * int(kib[b"VmRSS"]), "memory_peak": 1024 * int(kib[b"VmHWM"])}
    return {
        "memory_peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    }


@functools.lru_cache(maxsize=1)
def _gpu_gauges(device: torch.device, _second: int) -> dict[str, float]:
    """The driver is asked once a second, since its own averages change no faster."""
    readings = {}
    for name, read, unit in (("gpu_use", torch.cuda.utilization, 100), ("gpu_power_w", torch.cuda.power_draw, 1000)):
        with contextlib.suppress(Exception):  # nvidia-ml-py is an extra, and some GPUs have only one of the gauges.
            readings[name] = read(device) / unit
    return readings


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s of square matrix products on this rank, measured for about a tenth of a second."""
    largest, repeats = (4096, 8) if device.type == "cuda" else (2048, 1)
    generator = torch.Generator(device).manual_seed(0)
    first = largest if device.type == "cuda" else 64  # A GPU would have to load kernels for each new size.
    matrix = torch.randn(first, first, generator=generator, device=device, dtype=dtype)
    _time_products(matrix, 1)  # The first product loads the library.
    best, deadline = 0.0, time.perf_counter() + 0.1
    while True:
        size, seconds = len(matrix), _time_products(matrix, repeats)
        best = max(best, 2 * size**3 * repeats / seconds)
        if time.perf_counter() >= deadline:
            return best
        # Twice the size takes eight times as long, and some types are very slow on some devices.
        if seconds < 0.003 and size < largest:
            matrix = torch.randn(2 * size, 2 * size, generator=generator, device=device, dtype=dtype)


def _time_products(matrix: torch.Tensor, repeats: int) -> float:
    product, synchronize = torch.empty_like(matrix), torch.get_device_module(matrix.device).synchronize
    synchronize(matrix.device)
    start = time.perf_counter()
    for _ in range(repeats):
        torch.mm(matrix, matrix, out=product)
    synchronize(matrix.device)
    return time.perf_counter() - start


class PhaseTimer:
    """Seconds spent in each phase of a step. On CUDA they are measured by events, so the host never waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[str, float] = defaultdict(float)
        self._pending: deque[tuple[str, torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        if self._device.type == "cuda":
            first = self._mark()
            yield
            self._pending.append((name, first, self._mark()))
            self._count_finished()
        else:
            start = time.perf_counter()
            yield
            self._seconds[name] += time.perf_counter() - start

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call, as `time_NAME`. One that is still running counts next time."""
        self._count_finished()
        taken = {f"time_{name}": 0.0 for name, *_ in self._pending}
        taken |= {f"time_{name}": seconds for name, seconds in self._seconds.items()}
        self._seconds.clear()
        return taken

    def _mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _count_finished(self) -> None:
        while self._pending and self._pending[0][2].query():
            name, first, last = self._pending.popleft()
            self._seconds[name] += first.elapsed_time(last) / 1000
