"""Readings of the machine: memory, GPU use, peak speed, and time by phase."""

import contextlib
import logging
import resource
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

import torch

logger = logging.getLogger(__name__)

_CUDA_MEMORY = {
    "memory_allocated": "allocated_bytes.all.current",
    "memory_peak": "allocated_bytes.all.peak",
    "memory_reserved": "reserved_bytes.all.current",
    "memory_fragmented": "inactive_split_bytes.all.current",
}


class MachineMonitor:
    """This rank's memory in bytes and, with nvidia-ml-py, its GPU's use and power. Never waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = torch.device(device)
        self._gauges = _GpuGauges(self._device) if self._device.type == "cuda" else None

    def sample(self) -> dict[str, float]:
        readings = _process_memory()
        if self._gauges is not None:
            statistics = torch.cuda.memory_stats(self._device)
            readings |= {name: statistics.get(key, 0) for name, key in _CUDA_MEMORY.items()}
            readings |= self._gauges.read()
        return readings


def _process_memory() -> dict[str, float]:
    try:
        lines = Path("/proc/self/status").read_text(errors="replace").splitlines()
    except OSError:
        lines = []
    names = {"VmRSS": "memory_resident", "VmHWM": "memory_peak"}
    readings: dict[str, float] = {names[line[:5]]: int(line.split()[1]) * 1024 for line in lines if line[:5] in names}
    if "memory_peak" not in readings:
        unit = 1 if sys.platform == "darwin" else 1024
        readings["memory_peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return readings


class _GpuGauges:
    """Use and power from NVML, asked at most once a second: the driver's own averages change no faster."""

    def __init__(self, device: torch.device) -> None:
        self._handle = None
        self._readings: dict[str, float] = {}
        self._read_at = -float("inf")
        try:
            import pynvml
        except ImportError:
            return
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            # NVML's numbers ignore CUDA_VISIBLE_DEVICES. The UUID means the same GPU to both.
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        except pynvml.NVMLError as error:
            logger.info("GPU use and power will not be logged: NVML says %s.", error)

    def read(self) -> dict[str, float]:
        if self._handle is not None and time.monotonic() - self._read_at >= 1.0:
            self._readings, self._read_at = {}, time.monotonic()
            # Some GPUs have only one of the two gauges.
            with contextlib.suppress(self._nvml.NVMLError):
                self._readings["gpu_use"] = self._nvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100
            with contextlib.suppress(self._nvml.NVMLError):
                self._readings["gpu_power_w"] = self._nvml.nvmlDeviceGetPowerUsage(self._handle) / 1000
        return self._readings


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s of square matrix products on this rank, measured for about a tenth of a second."""
    device = torch.device(device)
    largest, repeats = (4096, 8) if device.type == "cuda" else (2048, 1)
    generator = torch.Generator(device).manual_seed(0)
    first = largest if device.type == "cuda" else 64  # On a GPU each new size would spend the time loading kernels.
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
    product = torch.empty_like(matrix)
    _synchronize(matrix.device)
    start = time.perf_counter()
    for _ in range(repeats):
        torch.mm(matrix, matrix, out=product)
    _synchronize(matrix.device)
    return time.perf_counter() - start


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class PhaseTimer:
    """Seconds spent in each phase of a step. On CUDA they are the stream's, and nothing waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = torch.device(device)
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
