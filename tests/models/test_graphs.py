"""The logic of capturing, against a stand-in for torch.cuda that fails as torch 2.11 does."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from arcring.models import buckets as graphs
from arcring.models.buckets import StepGraphs


class Generator:
    def __init__(self, state=None):
        self.state = state or SimpleNamespace(capturing=False)

    def graphsafe_get_state(self):
        return Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state

    def clone_state(self):
        return Generator()


class Cuda:
    """A capture runs no work. One that fails leaves the generator's state and the allocator in capture mode."""

    def __init__(self):
        self.default_generators, self.pools, self.recording_to = [Generator()], [], None
        self.graph_in_capture, self.steps, self.can_capture = None, [], True
        self.CUDAGraph, self.graph_pool_handle, self.stream = SimpleNamespace, object, nullcontext
        self.Stream = self.current_stream = Mock()

    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        state = self.default_generators[0].state
        state.capturing, self.recording_to, self.graph_in_capture = True, pool, graph
        self.pools.append(pool)
        try:
            yield
        finally:
            self.graph_in_capture = None
        state.capturing, self.recording_to = False, None

    def step(self, given):
        if self.graph_in_capture is None:
            self.steps.append("eager")
            return 2 * given
        if self.can_capture:
            output = torch.empty(())
            self.graph_in_capture.replay = lambda: (self.steps.append("replay"), output.copy_(2 * given))
            return output
        raise RuntimeError("operation not permitted when stream is capturing")

    def end_recording(self, device, pool):
        assert pool is self.recording_to
        self.recording_to = None


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    private = SimpleNamespace(_cuda_endAllocateToPool=cuda.end_recording)
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(cuda=cuda, _C=private))
    monkeypatch.setattr(graphs, "_capture_stream", graphs._capture_stream.__wrapped__)
    monkeypatch.setattr(StepGraphs, "capture_failed", False)
    return cuda


def repeat(steps, key, cuda, times):
    for number in range(times):
        assert steps.run(key, cuda.step, [torch.tensor(float(number))]) == 2 * number


def test_each_key_is_captured_once_into_one_pool(cuda):
    steps = StepGraphs(torch.device("cuda", 0))
    for key, times in [("a", 3), ("b", 1), ("a", 200)]:
        repeat(steps, key, cuda, times)
    assert cuda.steps == ["eager", "replay", "replay", "eager", *["replay"] * 200]
    assert steps.captures == len(cuda.pools) == 2 and len(set(cuda.pools)) == 1


def test_a_failed_capture_loses_no_step_and_leaves_the_generator_and_the_allocator_usable(cuda):
    cuda.can_capture, state = False, cuda.default_generators[0].state
    for key in "ab":
        repeat(StepGraphs(torch.device("cuda", 0)), key, cuda, 3)
    assert cuda.steps == ["eager"] * 6 and len(cuda.pools) == 1
    assert cuda.default_generators[0].state is state and not state.capturing and cuda.recording_to is None


def test_no_graph_is_replayed_after_a_failed_capture(cuda):
    steps = StepGraphs(torch.device("cuda", 0))
    repeat(steps, "a", cuda, 2)
    cuda.can_capture = False
    for key in "ba":
        repeat(steps, key, cuda, 2)
    assert cuda.steps == ["eager", "replay", *["eager"] * 4]
