from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from arcring.config.request import Request
from arcring.data.batches import MicroBatch
from arcring.models.family import family_of
from arcring.runtime.world import Topology
from arcring.training.capacity import capacity
from arcring.training.dry_run import activations, timing
from arcring.training.dry_run.batches import UpcomingBatches, fullest_pass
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

    def __init__(self, setup, device, cost):
        self.settings, self._cost, self.costs = setup.record.settings, cost, []
        self.family = family_of(self.settings)
        self.model = SimpleNamespace(zero_grad=lambda: None)
        self.world = SimpleNamespace(device=torch.device(device), size=1, largest=lambda *n: n, gather=lambda x: [x])

    def prepare(self, episodes):
        lengths = [self.family.tokenizer.lengths(episode) for episode in episodes]
        encoder, decoder = map(sum, zip(*lengths, strict=True))
        return MicroBatch(lengths, [], [SimpleNamespace(encoder=range(encoder), decoder=range(decoder))])

    def accumulate(self, micro, number):
        self.costs.append(self._cost(micro.lengths))

    def update(self, lr):
        pass


def load(lengths):
    return sum(2 * encoder + 3.6 * decoder for encoder, decoder in lengths)


def test_the_largest_batch_of_a_long_run_is_foreseen_from_its_start(monkeypatch):
    monkeypatch.setattr("arcring.training.dry_run.batches.SAMPLED_EPISODES", 800)
    setup, upcoming = upcoming_of(steps=1200)
    batches = [upcoming.lengths[rows] for rows in upcoming.fullest(1200)]
    lengths = [upcoming.family.tokenizer.lengths(episode) for episode in setup.sampler.episodes(0, 12000)]
    loads = [load(lengths[start : start + 10]) for start in range(0, 12000, 10)]
    assert max(loads) > 1.5 * loads[0]
    assert fullest_pass(batches, setup.record.settings, Topology())[0] == pytest.approx(max(loads), rel=0.15)


@pytest.mark.parametrize("room", [3e8, 1e12])
def test_a_gpus_steps_stay_within_its_memory_and_foretell_larger_ones(monkeypatch, room):
    setup, upcoming = upcoming_of(steps=5, batch_size=100)
    trainer = PretendTrainer(setup, "cuda", lambda lengths: int(max(1e8, 2e7 + 4000 * load(lengths))))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 5)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 5 + trainer.costs[-1])
    step_bytes = activations.climbed(trainer, upcoming, room, guessed_slope=3000)
    full = load(upcoming.lengths[upcoming.largest()])
    assert max(trainer.costs) < room and step_bytes(full) == pytest.approx(2e7 + 4000 * full, rel=0.1)


@pytest.mark.parametrize("flops_per_s", [1e8, 1e12])
def test_the_time_of_a_slow_batch_is_extrapolated_from_short_ones(monkeypatch, flops_per_s):
    setup, upcoming = upcoming_of(steps=20, batch_size=40)
    trainer = PretendTrainer(setup, "cpu", lambda lengths: 0.02 + upcoming.flops(lengths) / flops_per_s)
    upcoming.seconds_to_draw = 0

    def seconds_of(work, world):
        before = sum(trainer.costs)
        work()
        return sum(trainer.costs) - before

    monkeypatch.setattr(timing, "seconds_of", seconds_of)
    seconds, _ = timing.time_steps(trainer, upcoming, lambda lengths: True, 0.0)
    assert seconds == pytest.approx(0.02 + upcoming.typical()[0] / flops_per_s, rel=0.05)
    assert sum(trainer.costs) < 2 * timing.LONGEST_BATCH_S


def test_allocations_are_listed_in_order():
    assert list(accumulate(activations.allocations(lambda: torch.empty(100) + torch.empty(100))))[:3] == [
        400,
        800,
        1200,
    ]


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
