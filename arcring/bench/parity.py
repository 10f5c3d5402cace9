"""Compare a few steps on the launched topology with the plain reference, and one launch's tensors with another's."""

import copy
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from arcring.bench.reference import Outcome, reference_outcome
from arcring.config.settings import Settings
from arcring.config.values import build, flatten
from arcring.data.batches import local_batch
from arcring.data.episodes import Episode
from arcring.errors import UserError
from arcring.models.family import Family
from arcring.optim.metrics import Metrics
from arcring.optim.optimizer import Optimizer
from arcring.outputs import write_outputs
from arcring.runtime.device import compute_dtype
from arcring.runtime.world import Topology, World, gather
from arcring.training.setup import Setup
from arcring.training.trainer import Trainer

logger = logging.getLogger(__name__)

FORMAT = 1
TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "bfloat16": 1e-1}
SMALLEST_SCALE = 1e-3  # As a share of the largest value in any tensor.
MOST_MICRO_BATCHES = 2  # Enough to test accumulation. A step of a whole epoch would take the reference hours.
CUTS = 4

Tensors = dict[str, Tensor]  # `STEP/loss` and `STEP/PARAMETER`.


def tolerance_for(settings: Settings, device: torch.device) -> float:
    if compute_dtype(settings.speed.precision, device) == torch.bfloat16:
        return TOLERANCES["bfloat16"]
    return TOLERANCES["tf32" if device.type == "cuda" and settings.speed.tf32 else "float32"]


def differences(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Each tensor's largest difference, as a share of its largest value. Infinite if a value is not finite."""
    # A gradient that is zero in theory, such as that of a query with one key, is all rounding.
    floor = max([1e-12, *(SMALLEST_SCALE * float(each.abs().max()) for each in expected.values() if each.numel() > 1)])
    found = {}
    for name in expected:
        ours, theirs = (tensors[name].detach().cpu().double() for tensors in (actual, expected))
        share = float((ours - theirs).abs().max() / theirs.abs().max().clamp(min=floor))
        found[name] = share if math.isfinite(share) else math.inf
    return found


def trainer_outcome(trainer: Trainer, micro_batches: Sequence[Sequence[Episode]]) -> Outcome:
    """Collective. The trainer keeps its gradients, ready for `update`."""
    for number, episodes in enumerate(micro_batches):
        trainer.accumulate(trainer.prepare(episodes), number)
    metrics = trainer.metrics.take()
    trainer.optimizer.gradients()  # A parameter that no rank used gets zeros.
    whole = gather(trainer.gradients(), trainer.world)
    return Outcome(
        metrics.loss / metrics.target_tokens,
        {name: getattr(metrics, name) for name in ("top1", "top2", "target_tokens", "solved", "examples")},
        {name: summed.cpu() / metrics.target_tokens for name, summed in whole.items()},
    )


class Comparison(NamedTuple):
    """One step, on rank 0."""

    ours: Tensors
    reference: Tensors
    look_ahead: float
    """What `look_ahead` finds with that step's weights."""


def compare_steps(setup: Setup, world: World, topology: Topology, steps: int) -> Iterator[Comparison]:
    """Collective. Only rank 0 yields.

    The reference has its own unsharded optimizer, so a wrong update shows in the next step. That optimizer is fed the
    topology's gradients, since Adam would turn rounding in a gradient near zero into a whole step of difference.
    """
    settings, task_rows = setup.record.settings, 1 + len(setup.record.task_keys)
    settings = build(flatten(settings) | {"dropout": 0.0, "sparse_task_updates": False})  # The reference has neither.
    weights = dict(setup.parent_weights()) if setup.parent else None
    trainer = Trainer(settings, world, topology, task_rows, None if weights is None else weights.items())
    family = trainer.family
    _make_comparable(trainer.model)
    if world.is_main:
        model = family.build_reference(task_rows, weights)
        _make_comparable(model)
        optimizer = Optimizer(model, settings.optim, World(torch.device("cpu")))
    for step, micro_batches in enumerate(islice(_steps(setup), steps), 1):
        buffers = {name: buffer.to("cpu", copy=True) for name, buffer in trainer.model.named_buffers()}
        ours = trainer_outcome(trainer, micro_batches)
        trainer.update(settings.optim.lr, Metrics(target_tokens=ours.counts["target_tokens"]))
        if world.is_main:
            episodes = [episode for episodes in micro_batches for episode in episodes]
            for name, buffer in model.named_buffers():  # The reference makes another number of passes.
                buffer.data = buffers[name]
            # In float32, Transformers' sum over all query-key pairs loses digits of a position bias's gradient.
            precise = copy.deepcopy(model).double() if family.tokenizer.masks.bias_reach else model
            plain = reference_outcome(family, precise, episodes)
            logger.info("step %d: loss %.6f, and %.6f in the reference", step, ours.loss, plain.loss)
            for name, gradient in ours.gradients.items():
                model.get_parameter(name).grad = gradient.view_as(model.get_parameter(name)).clone()
            optimizer.step(settings.optim.lr)
            yield Comparison(_tensors(step, ours), _tensors(step, plain), look_ahead(family, model, episodes))
        world.gather(None)  # The others wait for the reference on the host, and not inside a GPU's collective.


@torch.no_grad()
def look_ahead(family: Family, model: nn.Module, episodes: Sequence[Episode]) -> float:
    """How far logits move when later decoder tokens are replaced, as a share of the largest logit.

    A causal decoder that sees the future learns to read its answers, and cannot generate them.
    `model` is plain and on the CPU. Its own random draws and its buffers are the same in every pass.
    """
    # A one-shot model's tokens hold nothing of the answer, and a pretrained reference masks the future itself.
    if not family.tokenizer.masks.causal or family.settings.model.pretrained is not None:
        return 0.0
    episode = sorted(episodes, key=lambda each: family.tokenizer.lengths(each)[1])[len(episodes) // 2]
    batch = local_batch([episode], family.tokenizer, torch.device("cpu"))
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def logits(decoder: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            result = family.logits(model, batch.encoder, decoder, batch.attention())[-1]
        for name, buffer in model.named_buffers():
            buffer.copy_(buffers[name])
        return result

    plain, first, largest = logits(batch.decoder), int(batch.target_rows[0]), 0.0
    for cut in np.unique(np.linspace(first + 1, len(plain) - 1, CUTS).astype(int)).tolist():
        changed = batch.decoder.clone()
        changed[cut:] = batch.decoder[first]  # The token that asks for the height differs from every later one.
        moved = (logits(changed) - plain)[:cut].abs().max() / plain.abs().max().clamp(min=1e-12)
        largest = max(largest, float(moved))
    return largest


def _make_comparable(model: nn.Module) -> None:
    """Turn off a model's own dropout, and smooth its ReLUs.

    Rounding can put a value on either side of a ReLU's kink, which changes gradients by more than the tolerance.
    """
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif type(module) is nn.ReLU:
            model.set_submodule(name, nn.Softplus(beta=10))


def _steps(setup: Setup) -> Iterator[list[list[Episode]]]:
    micro_batches: list[list[Episode]] = []
    for span in setup.schedule.spans(0, 0):
        if len(micro_batches) < MOST_MICRO_BATCHES:
            micro_batches.append(setup.sampler.episodes(span.start, span.stop))
        if span.ends_step:
            yield micro_batches
            micro_batches = []


def _tensors(step: int, outcome: Outcome) -> Tensors:
    named = {"loss": torch.tensor(outcome.loss, dtype=torch.float64), **outcome.gradients}
    return {f"{step}/{name}": tensor for name, tensor in named.items()}


def write_dump(path: Path, tensors: Tensors, tolerance: float) -> None:
    metadata = {"kind": "arcring parity", "format": str(FORMAT), "tolerance": repr(tolerance)}
    write_outputs({path: save({name: tensor.contiguous() for name, tensor in tensors.items()}, metadata)})


def compare_dumps(first: Path, second: Path) -> tuple[dict[str, float], float]:
    """The differences, and the tolerance of the less precise launch."""
    (ours, our_tolerance), (theirs, their_tolerance) = _read_dump(first), _read_dump(second)
    for name in sorted({*ours, *theirs}):
        if name not in ours or name not in theirs or ours[name].shape != theirs[name].shape:
            raise UserError(
                f"{first} and {second} do not hold the same tensors, for instance {name}. "
                "Dump both with the same model and --steps."
            )
    return differences(ours, theirs), max(our_tolerance, their_tolerance)


def _read_dump(path: Path) -> tuple[Tensors, float]:
    remedy = "Give a file that `arcring parity --dump` wrote."
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("kind") != "arcring parity" or not file.keys():
                raise UserError(f"{path} is not a parity dump. {remedy}")
            if int(metadata["format"]) > FORMAT:
                raise UserError(
                    f"{path} has format {metadata['format']}, but this arcring reads format {FORMAT}. Upgrade arcring."
                )
            return {name: file.get_tensor(name) for name in file.keys()}, float(metadata["tolerance"])  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}. {remedy}") from None
