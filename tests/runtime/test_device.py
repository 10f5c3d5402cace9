"""A GPU that torch cannot use is never passed over in silence."""

import os

import pytest
import torch

from arcring.errors import UserError
from arcring.runtime import device
from arcring.runtime.device import choose_device


@pytest.fixture
def warnings(monkeypatch, tmp_path):
    """On a machine whose nvidia-smi shows a GPU that torch does not find."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 535.104.05'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    messages = []
    monkeypatch.setattr(device.logger, "warning", lambda text, *values: messages.append(text % values))
    return messages


@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "driver is too old")])
def test_an_unusable_gpu_is_a_warning_or_under_device_cuda_an_error(warnings, monkeypatch, cuda, cause):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert choose_device("auto").type == "cpu"
    (warning,) = warnings
    assert "Tesla T4, driver 535.104.05" in warning and cause in warning
    with pytest.raises(UserError, match=cause):
        choose_device("cuda")


def test_a_user_who_chose_the_cpu_is_not_warned(warnings, monkeypatch):
    choose_device("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    choose_device("auto")
    assert not warnings


@pytest.mark.parametrize(
    ("builds", "capability", "runs"),
    [
        ("sm_75 sm_80 sm_90 sm_120 compute_120", (7, 0), False),
        ("sm_75 sm_80 sm_90a", (8, 9), True),
        ("sm_75 sm_80 sm_90a", (9, 0), True),
        ("sm_75 sm_80 sm_90", (10, 0), False),
        ("sm_80 compute_90", (12, 0), True),
        ("gfx90a gfx942", (9, 4), True),
    ],
)
def test_a_dropped_architecture_is_refused(monkeypatch, builds, capability, runs):
    answers = {"is_available": True, "device_count": 1, "set_device": None, "get_device_name": "Some GPU"}
    for name, answer in (answers | {"get_arch_list": builds.split(), "get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if runs:
        assert choose_device("auto") == torch.device("cuda", 0)
    else:
        with pytest.raises(UserError, match=r"no kernels for .*Some GPU"):
            choose_device("auto")
