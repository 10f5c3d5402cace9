"""`arcring bench step`: forward, backward and update, on the batches that training would see."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from arcring.bench import peers
from arcring.bench.ddp import DdpStep
from arcring.bench.measurement import OURS, Measurement, Variant, agreement, mean, ratio, time_variants
from arcring.bench.parity import tolerance_for
from arcring.bench.reference import GROUP_TOKENS, PaddedBatch, heads_first, pad_episodes, tokens_first
from arcring.bench.workload import CommonOptions, Step, Workload, option_changes, trainer_step
from arcring.config.values import Values
from arcring.data.batches import NO_TARGET, Attend, Attention, Batch, micro_batch
from arcring.data.episodes import Episode
from arcring.errors import UserError
from arcring.optim.step import Learner
from arcring.runtime.world import Topology, World
from arcring.telemetry.machine import matmul_peak
from arcring.training.trainer import Trainer

BASELINES = {"padded": "padded masked SDPA", "dense-ring": "a padded ring with dense masks", "one-rank": "one rank"}
BASELINES |= {"ddp-padded": "DDP on padded batches", "ddp-single": "DDP on one episode at a time"}
PEAK_TRIES = 5
DRIFT = 30  # Each variant trains its own weights, so rounding grows from step to step.
GPU_GROUP_TOKENS = 4 * GROUP_TOKENS

Baseline = Literal["padded", "dense-ring", "one-rank", "no-fsdp", "ddp-padded", "ddp-single", "options", "compile"]
Losses = Callable[[], Iterator[Tensor]]  # The summed loss of each forward pass.
Passes = Callable[[Workload, nn.Module, Sequence[Episode]], Losses]


@dataclass(frozen=True)
class Options(CommonOptions):
    """A training step without dropout. Without --config the model has one encoder and one decoder layer."""

    DEFAULTS: ClassVar[Values] = {"encoder_layers": 1, "decoder_layers": 1}

    against: tuple[Baseline, ...] = ()
    """Padded masked SDPA; a padded ring with dense masks; one rank; no FSDP; DDP on padded batches, or on one episode
    at a time; each memory option; --compile. The default is the first four, and DDP's two for a pretrained model."""


def measure(options: Options, workload: Workload) -> Iterator[Measurement]:
    world, batches = workload.world, workload.batches(options.repeats)
    usual: Sequence[str] = ("padded", "dense-ring", "one-rank", "no-fsdp")
    warm_up = workload.shorter_half(batches[0])
    if workload.settings.model.pretrained is not None:
        # Its activations take gigabytes, and whichever variant first touched that memory would pay seconds for it.
        usual, warm_up = ("ddp-padded", "ddp-single"), max(batches, key=lambda each: np.sum(workload.lengths(each)))
    against, peak = options.against or usual, _peak(workload)
    changes = option_changes(workload.settings) if "options" in against else {}
    if "compile" in against:
        changes["--compile"] = {"compile": True}
    trainers = {OURS: workload.trainer()} | {name: workload.trainer(**values) for name, values in changes.items()}
    variants = {name: Variant(partial(trainer_step, trainer)) for name, trainer in trainers.items()}
    timings = time_variants(world, variants | _baselines(against, workload), warm_up, batches)
    peak = max(peak, _peak(workload))

    ours = timings[OURS].seconds
    lengths = [workload.lengths(episodes) for episodes in batches]
    yield mean("seconds a step", ours)
    yield ratio("tokens a second", [sum(map(sum, each)) for each in lengths], ours)
    # Near 1 or above, one core cannot keep up with training, which then needs --data-workers.
    preparing = [_seconds_to_prepare(trainers[OURS], episodes) for episodes in batches]
    yield ratio("preparing a batch as a share of a step", preparing, ours)
    yield Measurement("final loss", timings[OURS].results[-1][0])
    yield Measurement("matrix-product peak of all ranks, GFLOP/s", peak / 1e9)
    flops = [workload.family.flops(each) for each in lengths]
    yield ratio("share of the peak", flops, ours, 1 / peak)
    for name, title in BASELINES.items():
        if name in timings:
            yield ratio(f"speed against {title}", timings[name].seconds, ours)
    if "no-fsdp" in timings:
        yield ratio("time against no FSDP and no offload", ours, timings["no-fsdp"].seconds)
    for name in changes:
        yield ratio(f"time with {name}", timings[name].seconds, ours)
    errors = [
        abs(value / expected - 1)
        for each in timings.values()
        for step, our_step in zip(each.results, timings[OURS].results, strict=False)
        for value, expected in zip(step, our_step, strict=True)
    ]
    tolerance = min(0.1, DRIFT * tolerance_for(workload.settings, world.device))
    yield agreement(world, "largest difference in loss and gradient norm", errors, tolerance)


def _baselines(against: Sequence[str], workload: Workload) -> dict[str, Variant[list[Episode]]]:
    world, alone = workload.world, World(workload.world.device)
    makers: dict[str, Callable[[], PaddedStep | Unsharded | DdpStep]] = {
        "padded": partial(PaddedStep, workload, alone, padded_passes),
        "dense-ring": partial(PaddedStep, workload, world, dense_ring_passes),
        "one-rank": partial(Unsharded, workload, alone, Topology()),
        "no-fsdp": partial(Unsharded, workload, world, workload.topology),
        "ddp-padded": partial(DdpStep, workload, pads=True),
        "ddp-single": partial(DdpStep, workload, pads=False),
    }
    return {
        name: Variant(make().prepare_step, alone=name in ("padded", "one-rank"), all_cores=name == "padded")
        for name, make in makers.items()
        if name in against
    }


def _seconds_to_prepare(trainer: Trainer, episodes: list[Episode]) -> float:
    start = time.perf_counter()
    trainer.prepare(episodes)
    return max(trainer.world.gather(time.perf_counter() - start))


def _peak(workload: Workload) -> float:
    """All ranks multiply at once, as they do in a step. The best of a few tries counts."""
    return max(
        sum(workload.world.gather(matmul_peak(workload.world.device, workload.dtype))) for _ in range(PEAK_TRIES)
    )


class Unsharded(Learner):
    """arcring's own step without FSDP2. Each rank of `world` has a whole model and optimizer."""

    def __init__(self, workload: Workload, world: World, topology: Topology) -> None:
        super().__init__(workload.family, workload.plain_model(), world)
        self.optimizer, self._workload, self._topology = workload.plain_optimizer(self.model), workload, topology

    def prepare_step(self, episodes: Sequence[Episode]) -> Step:
        micro = micro_batch(episodes, self.family.tokenizer, self._topology, self.settings.speed.token_budget)

        def step() -> tuple[float, float]:
            self.backward(micro)
            _add_up(self.optimizer.gradients(), self.world)
            metrics, grad_norm = self.update(self.settings.optim.lr)
            return metrics.loss / metrics.target_tokens, grad_norm

        return step

    def _summed_loss(self, batch: Batch) -> Tensor:
        with self._workload.autocast():
            return super()._summed_loss(batch)

    def _squared_norm(self) -> Tensor:
        return super()._squared_norm() / self.world.size  # `update` adds up the ranks' parts, and each has the whole.


class PaddedStep:
    """The step of the baselines that pad their batches, and so cannot use arcring's."""

    def __init__(self, workload: Workload, world: World, passes: Passes) -> None:
        self._workload, self._world, self._passes, self._model = workload, world, passes, workload.reference_model()
        self._optimizer = workload.plain_optimizer(self._model)

    def prepare_step(self, episodes: Sequence[Episode]) -> Step:
        targets = int((self._workload.family.tokenizer.packed(episodes).targets != NO_TARGET).sum())
        return partial(self._step, self._passes(self._workload, self._model, episodes), targets)

    def _step(self, losses: Losses, targets: int) -> tuple[float, float]:
        total = torch.zeros(1, device=self._world.device)
        with self._workload.autocast():
            for loss in losses():
                with torch.autocast(self._world.device.type, enabled=False):
                    loss.backward()
                total += loss.detach()
        _add_up([total, *self._optimizer.gradients()], self._world)
        return total.item() / targets, self._optimizer.step(self._workload.settings.optim.lr, 1 / targets)


def _add_up(tensors: Sequence[Tensor], world: World) -> None:
    """In place, with one all-reduce."""
    if world.size > 1:
        parts = [each.view(-1) for each in tensors]
        flat = torch.cat(parts)
        dist.all_reduce(flat, group=world.group)
        torch._foreach_copy_(parts, flat.split([len(each) for each in parts]))


def padded_passes(workload: Workload, model: nn.Module, episodes: Sequence[Episode]) -> Losses:
    groups = list(_row_groups(pad_episodes(episodes, workload.family.tokenizer), workload))
    return lambda: (rows.summed_loss(rows.logits(workload.family, model), workload.settings) for rows in groups)


def dense_ring_passes(workload: Workload, model: nn.Module, episodes: Sequence[Episode]) -> Losses:
    """Each rank holds one contiguous part of every padded row."""
    ring, family = peers.whole_world("contiguous"), workload.family
    if not family.tokenizer.masks.causal or family.settings.model.pretrained is not None:
        raise UserError("the dense ring runs only causal grid models. Leave it out of --against.")

    def loss(batch: PaddedBatch) -> Tensor:
        ours = PaddedBatch(*(each.chunk(ring.ring_size, 1)[ring.ring_rank] for each in batch))
        encoder, decoder = batch.encoder_mask, batch.decoder_parts > 0
        kinds = (encoder, encoder, False), (decoder, decoder, True), (decoder, encoder, False)
        attention = Attention(*(_dense_ring(ring, *kind) for kind in kinds))
        return ours.summed_loss(ours.logits(family, model, attention), workload.settings)

    return partial(map, loss, list(_row_groups(pad_episodes(episodes, family.tokenizer, ring.ring_size), workload)))


def _dense_ring(ring: Topology, queries: Tensor, keys: Tensor, causal: bool) -> Attend:
    """`queries` and `keys` are the whole batch's padding masks. Their chunks serve every layer."""
    rows = peers.own_places(queries.shape[1], ring).to(keys.device)
    hidden = ~keys[:, None, None].expand(-1, 1, len(rows), -1)
    if causal:
        hidden = hidden | (rows[:, None] < torch.arange(keys.shape[1], device=keys.device))
    masks = [hidden.chunk(ring.ring_size, 3)[source].contiguous() for source in peers.hop_sources(ring)]
    has_keys = keys.any(1)[:, None, None, None]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (heads_first(x, len(keys)).contiguous() for x in (q, k, v))
        return tokens_first(peers.TorchRing.apply(q, k, v, peers.EXPLICIT, masks, ring.group) * has_keys)

    return attend


def _row_groups(batch: PaddedBatch, workload: Workload) -> Iterator[PaddedBatch]:
    """A few rows at a time, still padded to the whole batch's longest. That bounds the memory and adds no work."""
    room = GPU_GROUP_TOKENS if workload.world.device.type == "cuda" else GROUP_TOKENS
    rows = max(1, room // (batch.encoder.shape[1] + batch.decoder.shape[1]))
    for parts in zip(*(each.split(rows) for each in batch), strict=True):
        yield PaddedBatch(*parts).to(workload.world.device)
