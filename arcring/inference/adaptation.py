"""Test-time training: a copy of the model learns from a group of tasks' demonstrations, on one rank.

It lasts a number of steps, or under `--adapt-steps auto` a share of the time.
"""

import gc
import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from statistics import median
from typing import NamedTuple

import torch
from torch import nn

from arcring.config.settings import Settings
from arcring.data.augmentation import View
from arcring.data.batches import CancelCheck, MicroBatch, fitted, micro_batch
from arcring.data.episodes import NULL_TASK_ROW, Episode, fits
from arcring.data.loader import prefetch
from arcring.data.sampler import Sampler
from arcring.errors import UserError
from arcring.inference.loading import LoadedModel
from arcring.inference.options import AdaptationSettings
from arcring.inference.plan import batch_bytes, expected_cells
from arcring.models.adapter import with_adapter
from arcring.optim.optimizer import Optimizer
from arcring.optim.schedule import learning_rate
from arcring.optim.step import Learner
from arcring.runtime.world import Topology, World
from arcring.tasks.corpus import Corpus
from arcring.tasks.draws import derive_seed
from arcring.tasks.task import Task, TaskSet
from arcring.tasks.values import some

logger = logging.getLogger(__name__)

SHARE_OF_RUN_LR = 1 / 3
ADAPTER_LR = 5e-4
TASK_TABLE_SPEED_UP = 10
"""A new task's embedding starts as the one for unknown tasks, and has only a few steps to move away from it."""
EPISODES_PER_MICRO_BATCH = 128
CPU_PASS_TOKENS = 20_000
"""A larger batch accumulates its gradient, so that neither memory nor the wait for a stop grows with it."""
FEWEST_STEPS = 10
"""If there is no time for this many steps on every task, it is better to adapt only some of the tasks."""
STEP_OVERHEAD_TOKENS = 1000
ANSWER_OVERHEAD_CELLS = 20
PROMPT_SPEED_UP = 4
"""A cell of a prompt is read about this many times as fast as a cell of an answer is written."""
SPARE_SECONDS = 1.0


class Steps:
    """A length in optimizer steps."""

    def __init__(self, total: int) -> None:
        self.total = self.steps = total

    def schedule(self) -> Iterator[int]:
        """For each optimizer step, its place in a learning-rate schedule from 1 to `total`."""
        return iter(range(1, self.total + 1))


class Seconds:
    """A length in time. The learning-rate schedule follows the clock, so it ends on time at any pace."""

    total = 1000

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.steps, self.spent = 0, 0.0

    def schedule(self) -> Iterator[int]:
        start, share = time.monotonic(), 0.0
        while share < 1:
            expected_end = self.spent + self.spent / max(1, self.steps)
            self.steps += 1
            share = min(expected_end / self._seconds if expected_end < self._seconds else 1, self.steps / FEWEST_STEPS)
            yield max(1, math.ceil(share * self.total))
            self.spent = time.monotonic() - start


Length = Steps | Seconds


class Cost(NamedTuple):
    """A group's estimated costs. Only their ratios to those of other groups matter."""

    training: float
    answering: float


def mean_cells(tasks: TaskSet) -> float:
    """The mean number of cells in a pair, input and output together."""
    return tasks.shapes[:, ::2].astype(float).ravel() @ tasks.shapes[:, 1::2].ravel() / len(tasks.shapes)


def estimate_cost(group: TaskSet, batch_size: int, context_pairs: int, max_side: int) -> Cost:
    """The cost of training assumes one step for each task of the group."""
    pairs = 1 + min(context_pairs, max(0.0, float(group.demo_counts.mean()) - 1))
    cells = [expected_cells(task, pair.input, max_side) for task in group for pair in task.tests]
    step = STEP_OVERHEAD_TOKENS + batch_size * pairs * mean_cells(group)
    prompt = ANSWER_OVERHEAD_CELLS + pairs * mean_cells(group) / PROMPT_SPEED_UP
    return Cost(len(group) * step, sum(cells) + prompt * len(cells))


class TimeBudget:
    """Shares one rank's time among its groups, so that all get about as many steps. Each share is worked out when it
    is due, so later groups make up for an estimate that was wrong."""

    def __init__(self, costs: Sequence[Cost]) -> None:
        self._costs = costs
        self._training_left = list(accumulate(cost.training for cost in reversed(costs)))[::-1]
        self._answering_left = list(accumulate(cost.answering for cost in reversed(costs)))[::-1]
        self._paces: list[float] = []

    def note_answering(self, group: int, seconds: float) -> None:
        """`seconds` is the time that the group took, not counting its training steps."""
        self._paces.append(seconds / self._costs[group].answering)

    def training_seconds(self, group: int, seconds_left: float) -> float:
        # No later group can make up for an overrun of the last one, so reserve twice its expected time to answer.
        answering = median(self._paces[-5:]) * (self._answering_left[group] + self._costs[-1].answering)
        spare = max(0.0, seconds_left - answering - SPARE_SECONDS)
        return spare * self._costs[group].training / self._training_left[group]


class _Diverged(UserError):
    pass


def can_adapt_to(task: Task, loaded: LoadedModel) -> bool:
    return any(fits(pair, loaded.settings.model.max_side) for pair in _readable(task, loaded).demos)


def _readable(task: Task, loaded: LoadedModel) -> Task:
    """Only its demonstrations, without those that are too long for the model in some view."""
    tokenizer = loaded.family.tokenizer
    views = [View(0), View(4)] if loaded.settings.episodes.symmetries == "dihedral" else [View(0)]
    demos = [pair for pair in task.demos if all(fitted(Episode((), (), *pair, view), tokenizer) for view in views)]
    return replace(task, demos=demos, tests=[])


def batch_size(loaded: LoadedModel, settings: AdaptationSettings) -> int:
    return settings.adapt_batch_size or loaded.family.adapt_batch_size


def lora_rank(loaded: LoadedModel, settings: AdaptationSettings) -> int:
    return loaded.family.adapt_lora_rank if settings.adapt_lora_rank is None else settings.adapt_lora_rank


def adapt(
    loaded: LoadedModel, tasks: TaskSet, settings: AdaptationSettings, length: Length, check_cancel: CancelCheck
) -> LoadedModel:
    """A copy of `loaded` whose `model` has learnt `tasks`. With a length in steps it depends on the arguments alone.

    If nothing was learnt, it is `loaded` itself.
    """
    if not any(can_adapt_to(task, loaded) for task in tasks):
        return loaded
    rank = lora_rank(loaded, settings)
    if has_cycles := rank or loaded.settings.model.pretrained:
        gc.collect()  # This frees the last group's copy.
    seed, device = derive_seed("adaptation", loaded.settings.training.seed, *tasks.keys), loaded.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        (torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(seed)
        adapted, master = _trainable_copy(loaded, tasks, rank, seed)
        try:
            _train(adapted, master, tasks, settings, length, seed, check_cancel)
        except _Diverged as error:
            if settings.adapt_lr is not None or settings.adapt_embedding_lr_scale is not None:
                raise
            logger.warning("%s The unadapted model answers instead.", error)  # The rates are the defaults.
            return loaded
    if has_cycles and master is not adapted.model:
        del master
        gc.collect()
    return adapted


def embedding_lr_scale(run: Settings, settings: AdaptationSettings) -> float:
    if settings.adapt_embedding_lr_scale is not None:
        return settings.adapt_embedding_lr_scale
    return run.optim.embedding_lr_scale * (TASK_TABLE_SPEED_UP if run.model.task_embedding else 1)


def _trainable_copy(loaded: LoadedModel, tasks: TaskSet, rank: int, seed: int) -> tuple[LoadedModel, nn.Module]:
    """Also the model whose weights the optimizer updates. They are float32, since small updates vanish in 16 bits."""
    if loaded.settings.model.task_embedding:
        # The task embedding shrinks to these tasks. Each starts from its trained row, or the row for unknown tasks.
        keys = list(dict.fromkeys(tasks.keys))
        rows = [NULL_TASK_ROW, *(loaded.task_rows.get(key, NULL_TASK_ROW) for key in keys)]
        weights = loaded.family.with_task_rows(loaded.weights, rows)
        loaded = replace(loaded, weights=weights, task_rows={key: row for row, key in enumerate(keys, 1)})

    def build(dtype: torch.dtype) -> nn.Module:
        if rank:
            return with_adapter(loaded.model, rank, dtype, seed)
        model = replace(loaded, weights={name: each.clone() for name, each in loaded.weights.items()}).build(dtype)
        for parameter in map(model.get_parameter, loaded.family.base_weights(model)):
            parameter.requires_grad_().data = parameter.data.to(dtype)
        return model

    adapted = replace(loaded)
    vars(adapted).update(family=loaded.family, model=build(loaded.dtype))
    return adapted, adapted.model if loaded.dtype == torch.float32 else build(torch.float32)


def _train(
    loaded: LoadedModel,
    master: nn.Module,
    tasks: TaskSet,
    settings: AdaptationSettings,
    length: Length,
    seed: int,
    check_cancel: CancelCheck,
) -> None:
    model, run, device, size = loaded.model.train(), loaded.settings, loaded.device, batch_size(loaded, settings)
    corpus = Corpus([(TaskSet.from_tasks(_readable(task, loaded) for task in tasks), 1.0)], run.model.max_side)
    sampler = Sampler(
        corpus, run.model, replace(run.episodes, null_task_rate=0.0), seed, loaded.task_rows, loaded.family.tokenizer
    )
    has_adapter = bool(lora_rank(loaded, settings))
    optim = replace(
        run.optim,
        optimizer="adamw" if has_adapter else run.optim.optimizer,
        lr=settings.adapt_lr or (ADAPTER_LR if has_adapter else SHARE_OF_RUN_LR * run.optim.lr),
        embedding_lr_scale=embedding_lr_scale(run, settings),
        lr_schedule="wsd",
        warmup_steps=length.total // 10,
        lr_decay_share=0.5,
        final_lr_ratio=0.1,
        ema_decay=0.0,
    )
    copies = [] if master is model else list(zip(model.parameters(), master.parameters(), strict=True))
    copies = [(rounded, weight) for rounded, weight in copies if weight.requires_grad]
    learner = Learner(loaded.family, model, World(device))
    learner.optimizer = Optimizer(master, optim, learner.world, run.speed.precision)
    starts, budget = range(0, size, EPISODES_PER_MICRO_BATCH), CPU_PASS_TOKENS if device.type == "cpu" else None
    if run.model.pretrained is not None:
        # A pass may take as much memory as a batch of generation. If an episode needs more, blocks are recomputed.
        budget = max(1, int(batch_bytes(device) / (max(loaded.family.activations().saved) * loaded.dtype.itemsize)))
        longest = max(sum(loaded.family.tokenizer.lengths(each)) for each in sampler.episodes(0, 4 * len(corpus)))
        if run.speed.recompute != "block" and longest > budget:
            loaded.family.recompute(model, "block")

    def prepare(number: int) -> MicroBatch:
        step, part = divmod(number, len(starts))
        first, end = step * size + starts[part], step * size + min(size, starts[part] + EPISODES_PER_MICRO_BATCH)
        return micro_batch(sampler.episodes(first, end), loaded.family.tokenizer, Topology(), budget)

    with closing(prefetch(prepare, itertools.count())) as prepared:
        for step in length.schedule():
            for micro in itertools.islice(prepared, len(starts)):
                for loss in learner.losses(micro):
                    check_cancel()
                    loss.backward()
                    for rounded, weight in copies:  # An unused parameter has no gradient.
                        if rounded.grad is not None:
                            weight.grad = rounded.grad.float() if weight.grad is None else weight.grad + rounded.grad
                        rounded.grad = None
            if not math.isfinite(learner.update(learning_rate(optim, step, length.total, 0))[1]):
                raise _Diverged(f"adaptation to {some(list(tasks.ids))} diverged. Set --adapt-lr below {optim.lr:g}.")
            for rounded, weight in copies:
                rounded.detach().copy_(weight.detach())
    model.eval()
