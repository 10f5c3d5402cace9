from types import SimpleNamespace

import numpy as np
import pytest
import torch

from arcring.config.request import Request
from arcring.runtime.world import Topology
from arcring.training import capacity
from arcring.training.capacity import Bytes
from arcring.training.dry_run import memory, steps
from arcring.training.dry_run.memory import Memory, Phases, fullest_pass
from arcring.training.dry_run.steps import UpcomingBatches
from arcring.training.setup import prepare


def upcoming_of(**values):
    setup = prepare(
        Request.from_values({"config": "tiny", "train_data": "arc1:train", "eval_data": []} | values, "test"),
        None,
        None,
    )
    return setup, UpcomingBatches(setup, Topology())


class PretendTrainer:
    """A step costs what `cost` says of its episodes' lengths."""

    def __init__(self, family, device, cost):
        self.settings, self._tokenizer, self._cost, self.costs = family.settings, family.tokenizer, cost, []
        self.model = SimpleNamespace(zero_grad=lambda: None)
        self.world = SimpleNamespace(
            device=torch.device(device), size=1, gather=lambda x: [x], stop_if_asked=lambda signal: None
        )

    def prepare(self, episodes):
        return [self._tokenizer.lengths(episode) for episode in episodes]

    def accumulate(self, lengths, number):
        self.costs.append(self._cost(lengths))

    def update(self, lr):
        pass


def load(lengths, family):
    return float(np.sum(lengths, 0) @ family.activations().saved)


def test_the_largest_batch_of_a_long_run_is_foreseen_from_its_start(monkeypatch):
    monkeypatch.setattr(steps, "SAMPLED_EPISODES", 800)
    setup, upcoming = upcoming_of(steps=1200)
    batches = [upcoming.lengths[rows].tolist() for rows in upcoming.fullest(1200)]
    lengths = [upcoming.family.tokenizer.lengths(episode) for episode in setup.sampler.episodes(0, 12000)]
    loads = [load(lengths[start : start + 10], upcoming.family) for start in range(0, 12000, 10)]
    assert max(loads) > 1.5 * loads[0]
    assert fullest_pass(batches, upcoming.family, Topology())[0] == pytest.approx(max(loads), rel=0.15)


@pytest.mark.parametrize("room", [5e8, 1e12])
def test_a_gpus_steps_stay_within_its_memory_and_foretell_larger_ones(monkeypatch, room):
    def cost(lengths):
        """A third more than the family's estimate, and never under what the gradients take."""
        return max(1e8, 2e7 + 1.33 * 4 * load(lengths, upcoming.family))

    setup, upcoming = upcoming_of(steps=5, batch_size=100, precision="float32", data_workers=1)
    trainer = PretendTrainer(upcoming.family, "cuda", cost)
    monkeypatch.setattr(memory, "capacity", lambda world: Bytes(room, 1e12))
    monkeypatch.setattr(memory, "in_use", lambda world: Bytes(5, 5))
    monkeypatch.setattr(memory, "peak_in_use", lambda world: max(trainer.costs))
    monkeypatch.setattr(steps, "seconds_of", lambda work, world: work() or 0.5)
    forecast, largest = Memory(setup, trainer.world, Topology()), upcoming.lengths[upcoming.largest()].tolist()
    steps.take_steps(trainer, upcoming, forecast, None)
    assert max(trainer.costs) < room and cost(largest) > 1e9
    assert forecast.peak([largest], Phases()).device == pytest.approx(cost(largest), rel=0.1)


@pytest.mark.parametrize("flops_per_s", [1e8, 1e12])
def test_the_time_of_a_slow_batch_is_extrapolated_from_short_ones(monkeypatch, flops_per_s):
    _, upcoming = upcoming_of(steps=20, batch_size=40, data_workers=0)
    trainer = PretendTrainer(upcoming.family, "cpu", lambda lengths: 0.02 + upcoming.flops(lengths) / flops_per_s)
    upcoming.seconds_to_draw = 0

    def seconds_of(work, world):
        before = sum(trainer.costs)
        work()
        return sum(trainer.costs) - before

    monkeypatch.setattr(steps, "seconds_of", seconds_of)
    roomy = SimpleNamespace(fits=lambda lengths: True, record=lambda lengths: None)
    seconds, _ = steps.take_steps(trainer, upcoming, roomy, None)
    assert seconds == pytest.approx(0.02 + upcoming.typical()[0] / flops_per_s, rel=0.05)
    assert sum(trainer.costs) < 2 * steps.LONGEST_BATCH_S


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000\n", "memory.stat": "anon 1000\nanon_thp 0\nfile 3000\n"},
        {"memory.max": "max\n", "memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "total_rss 1000\n"},
    ],
)
def test_a_containers_limit_is_shared_among_its_ranks(monkeypatch, tmp_path, files):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(capacity, "CGROUPS", tmp_path)
    assert capacity.free_host_bytes(node_size=2) == 2000
