import gc
import os
import shutil
import threading
from types import SimpleNamespace

import torch

from arcring.data import loader
from arcring.runtime.stopping import Background
from arcring.runtime.world import World


def test_a_gpu_has_workers_whose_batches_need_no_room_in_dev_shm(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=64 << 20, free=64 << 20))
    monkeypatch.setattr(loader, "cores_per_rank", lambda node_size: 4)
    assert loader.default_workers(World(torch.device("cuda"))) == 3

    def prepare(item):
        return {"tokens": torch.arange(item * 10_000, dtype=torch.int16).reshape(item * 5_000, 2).T}

    with loader.load_batches(prepare, range(4), 2, torch.device("cpu")) as batches:
        received = list(batches)
    assert [item for item, _ in received] == [0, 1, 2, 3]
    for item, batch in received:
        assert torch.equal(batch["tokens"], prepare(item)["tokens"]) and not batch["tokens"].is_shared()


def test_a_worker_frees_nothing_of_its_rank(monkeypatch):
    class Group:
        """Like a process group, it can be freed only in the process that has its threads."""

        owner = os.getpid()

        def __del__(self):
            if os.getpid() != self.owner:
                os._exit(1)

    def load():
        with loader.load_batches(str, range(2), 1, torch.device("cpu")) as batches:
            return list(batches)

    monkeypatch.setattr(loader, "_start_worker", lambda number: gc.collect())
    local, garbage = threading.local(), [Group()]
    local.group = Group()  # DTensor's cache keeps groups in this way.
    garbage.append(garbage)
    del garbage
    assert Background(load).result() == [(0, "0"), (1, "1")]


def test_starting_workers_does_not_disturb_other_threads():
    done = threading.Event()

    def build_tuples():
        while not done.is_set():
            tuple(number for number in range(1000))

    building = Background(build_tuples)
    try:
        for _ in range(8):
            with loader.load_batches(str, range(1), 1, torch.device("cpu")) as batches:
                assert list(batches) == [(0, "0")]
    finally:
        done.set()
    building.result()
