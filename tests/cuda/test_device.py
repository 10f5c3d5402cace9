"""The simulated GPU notices what a real one would wait for or refuse."""

import pytest
import torch

from tests.cuda.device import Event, GpuMode, gpu


@pytest.fixture
def x():
    with GpuMode():
        gpu.__init__()
        yield torch.ones(4, 4, device="meta")


def wait_for_an_event(x):
    (event := Event()).record()
    event.synchronize()
    event.synchronize()  # By now it has happened.


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.copy_(torch.ones(4, 4)),
        lambda x: torch.ones(4).to("meta", non_blocking=True),
        lambda x: x + torch.tensor([1.0], device="meta"),
        lambda x: x[[0, 2]],
        lambda x: x[torch.tensor([0, 2])],
        wait_for_an_event,
    ],
)
def test_each_kind_of_wait_is_counted(x, action):
    action(x)
    assert len(gpu.steps[0]) == 1


def test_pinned_copies_do_not_wait_and_arrive_only_after_a_wait(x):
    x[0] = 2.0
    x += torch.ones(4).pin_memory().to("meta", non_blocking=True)
    copy = x.to("cpu", non_blocking=True)
    assert not gpu.steps[0] and copy.isnan().all()
    x.cpu()
    assert copy.isfinite().all()


@pytest.mark.parametrize(
    "action", [lambda x: x + torch.ones(4), lambda x: x @ x.bfloat16(), lambda x: x.nonzero(), lambda x: x[x > 0]]
)
def test_mixed_devices_mixed_types_and_shapes_that_depend_on_values_are_refused(x, action):
    with pytest.raises(RuntimeError):
        action(x)
