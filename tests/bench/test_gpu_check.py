import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from arcring.bench import gpu_check
from arcring.bench.gpu_check import Failed, Machine, run_checks

SCRIPT = Path(__file__).parents[2] / "launch" / "gpu-check.sh"


def program(code, limit=30):
    return lambda machine: machine.python("-c", code), limit


def test_checks_go_on_after_a_failure_and_a_hang(tmp_path, capsys):
    checks = {
        "broken": program("raise ValueError('no kernel')"),
        "hung": program("import time; time.sleep(60)", limit=0.3),
        "sound": program("print('first'); print('fine')"),
    }
    assert run_checks(Machine("cpu", 1, tmp_path), checks, 60) == 2
    _, broken, hung, sound = capsys.readouterr().out.splitlines()
    assert "FAILED" in broken and "ValueError: no kernel" in broken
    assert "FAILED" in hung and "timed out" in hung
    assert sound.split()[:2] == ["sound", "ok"] and sound.endswith("fine")
    assert "Traceback" in (tmp_path / "broken.log").read_text()


def test_all_checks_share_one_limit_of_under_ten_minutes(tmp_path, capsys):
    checks = {"hung": program("import time; time.sleep(60)"), "late": program("pass")}
    assert run_checks(Machine("cpu", 1, tmp_path), checks, 0.3) == 2
    assert "no time was left" in capsys.readouterr().out
    assert gpu_check.Options().seconds <= 570


def test_a_missed_speed_fails_only_on_the_gpu_that_it_was_set_for(tmp_path):
    assert Machine("cuda", 1, tmp_path, "NVIDIA L4").require_speed("share: 0.3", 0.3, 0.4) == "share: 0.3"
    with pytest.raises(Failed, match="target"):
        Machine("cuda", 1, tmp_path, "NVIDIA H100 80GB HBM3").require_speed("share: 0.3", 0.3, 0.4)


def test_the_kernel_check_passes_here_and_fails_on_a_wrong_ring(tmp_path, monkeypatch):
    assert "CPU flash: errors at most" in gpu_check.kernels(Machine("cpu", 1, tmp_path, log=tmp_path / "log"))
    monkeypatch.setattr(gpu_check, "ring_error", lambda *args, **kwargs: 0.5)
    with pytest.raises(SystemExit, match="is off by"):
        gpu_check.compare_kernels("cpu")


def test_the_rehearsal_trains_stops_resumes_and_evaluates_a_preset(tmp_path, capsys):
    checks = {name: gpu_check.CHECKS[name] for name in ("gpu-20", "step-speed")}
    assert run_checks(Machine("cpu", 1, tmp_path), checks, 480) == 0, capsys.readouterr().out
    _, preset, speed = capsys.readouterr().out.splitlines()
    assert "resumed to 30" in preset and "4 tasks answered with 0 CUDA graphs" in preset
    assert "of the peak" in speed and "time_data" in speed


def test_on_a_gpu_a_preset_keeps_its_model_batch_and_options(tmp_path):
    for preset in gpu_check.MINUTES:
        flags = [word for word in gpu_check._command(preset, Machine("cuda", 8, tmp_path)).split() if word[0] == "-"]
        assert flags == ["--config", "--train-minutes", "--eval-max-tasks", "--log-every-steps"]


def test_an_unknown_check_is_refused(capsys):
    assert gpu_check.main(["--only", "kernel"]) == 2
    assert "Choose from gpu-20" in capsys.readouterr().err


def run_without_packages(checkout):
    """A copy of the script, with a Python that sees only PYTHONPATH."""
    script, bare = checkout / "launch" / SCRIPT.name, checkout / "python"
    script.parent.mkdir()
    shutil.copy(SCRIPT, script)
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P -S "$@"\n')
    bare.chmod(0o755)
    environment = os.environ | {"PYTHON": str(bare), "PYTHONPATH": ""}
    return subprocess.run([script], env=environment, capture_output=True, text=True)


def test_the_script_names_missing_packages(tmp_path):
    result = run_without_packages(tmp_path)
    assert result.returncode == 2
    assert "lacks torch numpy einops" in result.stderr


def test_the_script_finds_fetched_packages(tmp_path):
    for name in "einops", "tqdm", "tyro", "typeguard", "arckit":
        (tmp_path / "build" / "gpu-check" / name).mkdir(parents=True)
    assert "lacks torch numpy safetensors." in run_without_packages(tmp_path).stderr
