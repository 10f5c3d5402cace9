import os

import pytest

from arcring.runtime import world


@pytest.mark.parametrize(
    ("asked", "ranks", "limit", "threads"),
    [
        ("", 1, "max 100000", 16),
        ("1", 1, "max 100000", 1),
        ("1", 4, "max 100000", 4),
        ("3", 4, "max 100000", 3),
        ("1", 2, "650000 100000", 3),
        ("", 2, "50000 100000", 1),
    ],
)
def test_threads_follow_the_user_and_the_container_but_not_torchrun(
    monkeypatch, tmp_path, asked, ranks, limit, threads
):
    (tmp_path / "cpu.max").write_text(limit)
    monkeypatch.setattr(world, "CPU_LIMIT", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert world.default_threads(ranks) == threads
