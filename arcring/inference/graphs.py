"""Repeating a step of fixed shapes. On CUDA it is captured in a graph, since launches cost more than its kernels."""

import logging
from collections.abc import Callable

import torch

from arcring.inference.packed import CancelCheck

logger = logging.getLogger(__name__)

FEWEST_REPLAYS = 8  # A capture costs about as much as a few plain steps.
REPLAYS_AHEAD = 64


class Repeater:
    _capture_failed = False  # Once it has, this process tries no more.

    def __init__(self, device: torch.device, static: bool | None = None) -> None:
        self._capture = device.type == "cuda" and not Repeater._capture_failed
        self.static = self._capture if static is None else static
        """Whether steps should keep their shapes for as long as they can, at the price of some idle work."""
        self.captures = 0

    def repeat(self, step: Callable[[], None], times: int, check_cancel: CancelCheck) -> None:
        """`step` keeps all its state in tensors that it changes in place, and never waits for the device."""
        step()  # Also the warm-up that a capture needs.
        graph = self._record(step) if self._capture and times > FEWEST_REPLAYS else None
        for count in range(1, times):
            check_cancel()
            if graph is None:
                step()
            else:
                graph.replay()
                if count % REPLAYS_AHEAD == 0:  # Or a stop would wait behind a long queue.
                    torch.cuda.current_stream().synchronize()
        if graph is not None:
            torch.cuda.current_stream().synchronize()  # The graph's memory is freed with it.
        check_cancel()

    def _record(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # Other threads go on using the GPU: NCCL's watchdog, and perhaps a background save.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                step()
        except RuntimeError as error:
            torch.cuda.set_stream(stream)  # A failed capture leaves its own stream current.
            logger.warning("Decoding goes on more slowly without CUDA graphs, whose capture failed: %s", error)
            self._capture = self.static = False
            Repeater._capture_failed = True
            return None
        self.captures += 1
        return graph
