"""Test-time training: a copy of the model learns from a group of tasks' demonstrations, on one rank."""

import itertools
import logging
import math
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from arcring.config.settings import Settings
from arcring.data.batches import Batch, micro_batch
from arcring.data.episodes import NULL_TASK_ROW, fits
from arcring.data.loader import prefetch
from arcring.data.sampler import Sampler
from arcring.data.tokenizer import NO_TARGET, Tokenizer
from arcring.errors import ArcringError, UserError
from arcring.inference.budget import Length
from arcring.inference.loading import LoadedModel
from arcring.inference.options import AdaptationSettings
from arcring.inference.packed import CancelCheck
from arcring.model.building import run_model, with_task_rows
from arcring.model.loss import loss_terms
from arcring.optim.optimizer import Optimizer
from arcring.optim.schedule import learning_rate
from arcring.runtime.world import Topology, World
from arcring.tasks.corpus import Corpus
from arcring.tasks.draws import derive_seed
from arcring.tasks.task import Task, TaskSet
from arcring.tasks.values import some

logger = logging.getLogger(__name__)

SHARE_OF_RUN_LR = 1 / 3
TASK_TABLE_SPEED_UP = 10
"""A new task's rows have few steps in which to move away from the null row. A number of steps keeps the run's rate, so
that a stored model's answers stay the same."""
EPISODES_PER_PASS = 128
"""A larger batch accumulates its gradient, so that neither memory nor the wait for a stop grows with it."""
SLOW_PASS_TOKENS = 20_000


class _Diverged(UserError):
    pass


def can_adapt_to(task: Task, max_side: int) -> bool:
    return any(fits(pair, max_side) for pair in task.demos)


def adapt(
    loaded: LoadedModel, tasks: TaskSet, settings: AdaptationSettings, length: Length, check_cancel: CancelCheck
) -> LoadedModel:
    """A copy of `loaded` whose `model` has learnt `tasks`. With a length in steps it depends on the arguments alone."""
    adapted, device = _with_own_rows(loaded, tasks), loaded.device
    if any(can_adapt_to(task, loaded.settings.model.max_side) for task in tasks):
        seed = derive_seed("adaptation", loaded.settings.training.seed, *tasks.keys)
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            (torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(seed)
            try:
                _train(adapted, tasks, settings, length, seed, check_cancel)
            except torch.OutOfMemoryError:
                raise ArcringError("adaptation ran out of memory. Lower --adapt-batch-size.") from None
            except _Diverged as error:
                if settings.adapt_lr is not None or settings.adapt_embedding_lr_scale is not None:
                    raise
                logger.warning("%s The unadapted model answers instead.", error)  # No flag is at fault.
                return loaded
    return adapted


def embedding_lr_scale(run: Settings, settings: AdaptationSettings) -> float:
    if settings.adapt_embedding_lr_scale is not None:
        return settings.adapt_embedding_lr_scale
    is_faster = settings.adapt_steps == "auto" and run.model.task_embedding
    return run.optim.embedding_lr_scale * (TASK_TABLE_SPEED_UP if is_faster else 1)


def _with_own_rows(loaded: LoadedModel, tasks: TaskSet) -> LoadedModel:
    """A task embedding of just these tasks. Each starts from its trained row, or else from the null row."""
    if not loaded.settings.model.task_embedding:
        return replace(loaded)
    keys = list(dict.fromkeys(tasks.keys))
    rows = [NULL_TASK_ROW, *(loaded.task_rows.get(key, NULL_TASK_ROW) for key in keys)]
    weights = with_task_rows(loaded.settings, loaded.weights, rows)
    return replace(loaded, weights=weights, task_rows={key: row for row, key in enumerate(keys, 1)})


def _train(
    loaded: LoadedModel,
    tasks: TaskSet,
    settings: AdaptationSettings,
    length: Length,
    seed: int,
    check_cancel: CancelCheck,
) -> None:
    model, run, device, size = loaded.model.train(), loaded.settings, loaded.device, settings.adapt_batch_size
    corpus = Corpus([(TaskSet.from_tasks(replace(task, tests=[]) for task in tasks), 1.0)], run.model.max_side)
    sampler = Sampler(corpus, run.model, replace(run.episodes, null_task_rate=0.0), seed, loaded.task_rows)
    optim = replace(
        run.optim,
        lr=settings.adapt_lr or SHARE_OF_RUN_LR * run.optim.lr,
        embedding_lr_scale=embedding_lr_scale(run, settings),
        lr_schedule="wsd",
        warmup_steps=length.total // 10,
        lr_decay_share=0.5,
        final_lr_ratio=0.1,
        ema_decay=0.0,
    )
    # Small updates vanish in 16 bits, so the optimizer has weights of its own in float32.
    master = model if loaded.dtype == torch.float32 else loaded.build(torch.float32)
    copies = [] if master is model else list(zip(model.parameters(), master.parameters(), strict=True))
    optimizer = Optimizer(master, optim, World(device), run.speed.precision)
    tokenizer = Tokenizer(run.model)

    starts = range(0, size, EPISODES_PER_PASS)

    def prepare(number: int) -> Batch:
        step, part = divmod(number, len(starts))
        first, end = step * size + starts[part], step * size + min(size, starts[part] + EPISODES_PER_PASS)
        return micro_batch(sampler.episodes(first, end), tokenizer, Topology()).passes[0]

    with closing(prefetch(prepare, itertools.count())) as batches:
        for step in length.schedule():
            targets = []
            for on_host in itertools.islice(batches, len(starts)):
                check_cancel()
                batch = on_host.to(device)
                targets.append(len(batch.target_rows))
                with _checking_within_a_pass(batch, check_cancel):
                    loss = _mean_loss(run, run_model(model, batch.encoder, batch.decoder, batch.attention()), batch)
                (loss * (targets[-1] / targets[0])).backward()
                for rounded, weight in copies:  # A frozen or unused parameter has no gradient.
                    if rounded.grad is not None:
                        weight.grad = rounded.grad.float() if weight.grad is None else weight.grad + rounded.grad
                    rounded.grad = None
            rate = learning_rate(optim, step, length.total, 0)
            if not math.isfinite(optimizer.step(rate, gradient_scale=targets[0] / sum(targets))):
                raise _Diverged(f"adaptation to {some(list(tasks.ids))} diverged. Set --adapt-lr below {optim.lr:g}.")
            for rounded, weight in copies:
                rounded.detach().copy_(weight.detach())
    model.eval()


def _checking_within_a_pass(batch: Batch, check_cancel: CancelCheck) -> AbstractContextManager[object]:
    """A long pass takes a CPU many seconds. Check whenever it saves a tensor, and whenever its backward reads one."""

    def check(tensor: Tensor) -> Tensor:
        check_cancel()
        return tensor.detach()

    is_slow = batch.decoder.is_cpu and len(batch.encoder) + len(batch.decoder) > SLOW_PASS_TOKENS
    return torch.autograd.graph.saved_tensors_hooks(check, check) if is_slow else nullcontext()


def _mean_loss(settings: Settings, logits: Tensor, batch: Batch) -> Tensor:
    if settings.training.loss is None:  # `loss_terms` rounds differently, which would change a stored model's answers.
        return F.cross_entropy(logits, batch.targets, ignore_index=NO_TARGET)
    return torch.stack(list(loss_terms(settings, logits, batch).values())).sum() / len(batch.target_rows)
