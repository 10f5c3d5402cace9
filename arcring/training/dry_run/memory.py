"""A rank's peak memory over a run: measured steps where the model fits, and arithmetic for the rest."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from arcring.config.settings import Settings
from arcring.inference.plan import batch_bytes
from arcring.models.grid.tokenizer import SIZE_TOKENS
from arcring.models.grid.transformer import Block
from arcring.runtime.device import compute_dtype
from arcring.runtime.world import Topology, World
from arcring.tasks.splits import EvalSet
from arcring.training.capacity import Bytes, resident_and_peak, resident_bytes
from arcring.training.dry_run.activations import FEWEST_TOKENS, StepBytes, allocations, climbed, one_pass, replayed
from arcring.training.dry_run.batches import UpcomingBatches, fullest_pass
from arcring.training.dry_run.timing import seconds_of
from arcring.training.trainer import Trainer
from arcring.training.validation import validation_episodes

HOST_BYTES_PER_TOKEN = 1000
"""The batches that are prepared ahead."""
OTHER_HOST_BYTES = 24 << 20
"""The threads and modules of saving and logging."""


class Phases(NamedTuple):
    """What a run does besides its steps, in the order of `Cadence.all_of`."""

    saves: bool
    validates: bool
    evaluates: bool


class Arithmetic:
    """Bytes that follow from the settings and the number of parameters. The activations are the stock model's."""

    def __init__(self, settings: Settings, parameters: int, world: World) -> None:
        model, speed, optim = settings.model, settings.speed, settings.optim
        itemsize, inner = compute_dtype(speed.precision, world.device).itemsize, model.heads * model.head_dim
        layers = model.encoder_layers + model.decoder_layers
        self.whole, self.shard = 4 * parameters, 4 * parameters / world.size
        moments = (2 if optim.optimizer == "adamw" else 1.1) * getattr(torch, optim.optimizer_dtype).itemsize / 4
        self.state = self.shard * (1 + moments + bool(optim.ema_decay))
        self.offloaded = world.device.type == "cuda" and settings.launch.cpu_offload
        unit = min(parameters, max(speed.fsdp_unit_size, parameters / layers))
        gathered = min(parameters, 3 * unit) if speed.reshard_after_forward else parameters
        muon = 2 * self.shard * (optim.optimizer != "adamw")
        self.of_weights = itemsize * gathered + (itemsize + 8) * unit + muon
        """What the weights take on the device in a step, besides their sharded state and gradients."""
        self.weights = self.of_weights + (not self.offloaded) * (self.state + self.shard)
        attention, feed_forward = 5 * (model.width + inner), 4 * model.feed_forward_width
        kept = {"none": attention + feed_forward, "feed-forward": attention, "block": model.width}[speed.recompute]
        self.per_load = itemsize * (kept + 2 * (attention + feed_forward) / layers)
        self.copy = self.whole + itemsize * parameters
        """The unsharded model of an evaluation."""
        self.passing = itemsize * (4 * model.width + 3 * model.feed_forward_width)
        """What a token takes in a forward pass without gradients."""
        self.cached = itemsize * 2 * model.decoder_layers * inner


class Memory:
    """Foretells the peak for a run's settings, and for changes of them."""

    def __init__(
        self, upcoming: UpcomingBatches, eval_sets: Sequence[EvalSet], settings: Settings, world: World
    ) -> None:
        self._upcoming, self._settings, self._world = upcoming, settings, world
        self._at_start = self._in_use()
        self._tests = [
            np.array([upcoming.family.tokenizer.lengths(episode) for episode in episodes]).sum(1)
            for each in eval_sets
            if (episodes := validation_episodes(each.tasks, settings, {}))
        ]
        self._test_inputs = max((sum(len(task.tests) for task in each.tasks) for each in eval_sets), default=0)
        self._trainer: Trainer | None = None
        self._update: list[int] = []
        self._steps: dict[str, StepBytes] = {}

    def _in_use(self) -> Bytes:
        """Collective. On the fullest rank."""
        host = resident_bytes()
        device = torch.cuda.memory_allocated(self._world.device) if self._world.device.type == "cuda" else host
        return Bytes(*self._world.largest(int(device), int(host)))

    def measure_on(self, trainer: Trainer, capacity: Bytes) -> float:
        """Collective. Warm `trainer` up, and go by its real steps from now on. Returns the seconds of its update."""
        world, (_, peak_before) = self._world, resident_and_peak()
        micro, _ = one_pass(trainer, self._upcoming, FEWEST_TOKENS)
        for _ in range(3):
            trainer.model.zero_grad()
            trainer.accumulate(micro, 0)
        update = partial(trainer.update, 0.0)
        on_cpu = world.device.type == "cpu"
        seconds = seconds_of((lambda: self._update.extend(allocations(update))) if on_cpu else update, world)
        resident, peak = resident_and_peak()
        (fullest,) = world.largest(int(peak if peak > peak_before else resident))
        self._trainer, self._resting = trainer, self._in_use()
        self._least_step, self._room = fullest - self._resting.host, capacity.device - self._resting.device
        return seconds

    @property
    def can_recompute(self) -> bool:
        if self._trainer is None:
            return self._settings.model.model_class is None
        return any(isinstance(module, Block) for module in self._trainer.model.modules())

    def _measured_step(self, trainer: Trainer, recompute: str, guessed_slope: float) -> StepBytes:
        if recompute not in self._steps:
            blocks = [module for module in trainer.model.modules() if isinstance(module, Block)]
            for block in blocks:
                block.recompute = recompute
            if self._world.device.type == "cuda":
                self._steps[recompute] = climbed(trainer, self._upcoming, self._room, guessed_slope)
            else:
                self._steps[recompute] = replayed(trainer, self._upcoming, self._update, self._least_step)
            for block in blocks:
                block.recompute = self._settings.speed.recompute
        return self._steps[recompute]

    def peak(
        self, settings: Settings, parameters: int, topology: Topology, batches: Sequence[NDArray], phases: Phases
    ) -> Bytes:
        """Collective. The peak of a run whose fullest micro-batches have the lengths `batches`."""
        sums, on_gpu = Arithmetic(settings, parameters, self._world), self._world.device.type == "cuda"
        load, passes = fullest_pass(batches, settings, topology)
        if self._trainer is not None and settings.model == self._settings.model:
            measured = Arithmetic(self._settings, parameters, self._world)
            resting = self._resting.device + sums.weights - measured.weights
            step = self._measured_step(self._trainer, settings.speed.recompute, sums.per_load)(load)
        else:
            resting = self._at_start.device + (not sums.offloaded) * sums.state
            step = sums.of_weights + (not sums.offloaded) * sums.shard + sums.per_load * load
        accumulates = passes > 1 or settings.training.grad_accum != 1
        step += sums.shard * (accumulates and not sums.offloaded)
        device = resting + max(step, self._evaluation(settings, sums, topology, phases))
        tokens = max(lengths.sum() for lengths in batches) / self._world.size
        on_host = sums.state * phases.saves + HOST_BYTES_PER_TOKEN * tokens + OTHER_HOST_BYTES
        building = self._at_start.host + sums.whole + sums.shard  # Each rank draws the whole model on its CPU.
        if not on_gpu:
            return Bytes(*[max(device + on_host, building)] * 2)
        return Bytes(device, max(self._at_start.host + on_host + sums.offloaded * (sums.state + sums.shard), building))

    def _evaluation(self, settings: Settings, sums: Arithmetic, topology: Topology, phases: Phases) -> float:
        if not self._test_inputs or not (phases.validates or phases.evaluates):
            return 0
        size = settings.training.batch_size
        batches = [tokens[start : start + size] for tokens in self._tests for start in range(0, len(tokens), size)]
        longest = max((tokens.max() for tokens in batches), default=0)
        validated = max((tokens.sum() for tokens in batches), default=0) / self._world.size
        validated = max(min(validated, settings.speed.token_budget or validated), longest / topology.ring_size)
        room, per_token = batch_bytes(self._world.device), sums.cached + sums.passing
        answer = SIZE_TOKENS + settings.model.max_side**2
        asked = self._test_inputs * settings.inference.views * (longest + answer) / self._world.size
        generated = min(asked, settings.inference.generate_tokens or room / per_token)
        return sums.copy + max(2 * sums.passing * validated, phases.evaluates * per_token * generated)
