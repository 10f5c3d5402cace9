"""Decoding steps as CUDA graphs. A step's kernels are so small that launching them one by one takes longer."""

import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch

from arcring.inference.packed import CancelCheck

logger = logging.getLogger(__name__)

STEPS_BETWEEN_EVENTS = 64

Step = Callable[[], None]


class StepGraphs:
    """One graph for each key, all in one memory pool. On a CPU, or once a capture has failed, steps are just called."""

    capture_failed = False  # Then this process tries no more.

    def __init__(self, device: torch.device, capture: bool = True) -> None:
        self.captures = 0
        self._device, self._capture = device, capture and device.type == "cuda"
        self._pool = torch.cuda.graph_pool_handle() if self._capture else None
        self._steps: dict[Hashable, Step] = {}

    def repeat(self, key: Hashable, step: Step, times: int, check_cancel: CancelCheck) -> None:
        """Run the first `step` that was given for `key`. It must keep all its state in tensors, in place."""
        if key not in self._steps:
            self._steps[key] = step
            if self._capture and not StepGraphs.capture_failed:
                self._steps[key] = self._run_and_capture(step)
                times -= 1
        events: deque[torch.cuda.Event] = deque()
        for count in range(1, times + 1):
            self._steps[key]()
            check_cancel()
            if self._capture and count % STEPS_BETWEEN_EVENTS == 0:
                # A stop must not wait behind a long queue. Waiting for the event before leaves the device work to do.
                events.append(torch.cuda.current_stream(self._device).record_event())
                if len(events) > 1:
                    events.popleft().synchronize()

    def _run_and_capture(self, step: Step) -> Step:
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
        caller = torch.cuda.current_stream(self._device)
        stream.wait_stream(caller)
        with torch.cuda.stream(stream):  # This also restores the caller's stream, which a failed capture does not.
            step()  # Libraries set up their workspace for a stream on first use, which must not be captured.
            caller.wait_stream(stream)
            try:
                # Other threads go on using the GPU: NCCL's watchdog, and perhaps a background save.
                with (
                    _spare_random_state(self._device),
                    torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"),
                ):
                    step()
            except RuntimeError as error:
                # Some releases of torch leave the allocator recording, and it then never reuses FSDP's freed buffers.
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(stream.device_index, self._pool)  # type: ignore[arg-type]
                logger.warning("Decoding goes on more slowly without CUDA graphs, whose capture failed: %s", error)
                StepGraphs.capture_failed = True
                return step
        self.captures += 1
        return graph.replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _spare_random_state(device: torch.device) -> Iterator[None]:
    """A failed capture can leave the generator's state in capture mode, where dropout raises. So it gets a copy."""
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)
