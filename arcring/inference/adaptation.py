"""Test-time training: a copy of the model learns from a group of tasks' demonstrations, on one rank."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from arcring.data.batches import local_batch
from arcring.data.episodes import NULL_TASK_ROW, fits
from arcring.data.sampler import Sampler
from arcring.data.tokenizer import NO_TARGET
from arcring.errors import ArcringError, UserError
from arcring.inference.loading import LoadedModel
from arcring.inference.options import AdaptationSettings
from arcring.inference.packed import CancelCheck
from arcring.model.transformer import Transformer, with_task_rows
from arcring.optim.optimizer import Optimizer
from arcring.optim.schedule import learning_rate
from arcring.runtime.world import World
from arcring.tasks.corpus import Corpus
from arcring.tasks.draws import derive_seed
from arcring.tasks.task import Task, TaskSet
from arcring.tasks.values import some

SHARE_OF_RUN_LR = 1 / 3


def can_teach(task: Task, max_side: int) -> bool:
    return any(fits(pair, max_side) for pair in task.demos)


def adapt(
    trained: LoadedModel, tasks: TaskSet, settings: AdaptationSettings, device: torch.device, check_cancel: CancelCheck
) -> tuple[Transformer, dict[str, int]]:
    """A new model for `tasks`, and their rows in it. Both depend on the arguments alone."""
    own = _with_own_rows(trained, tasks)
    model = own.model(device, own.dtype(device))
    if any(can_teach(task, model.settings.max_side) for task in tasks):
        seed = derive_seed("adaptation", own.settings.training.seed, *tasks.keys)
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            (torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(seed)
            try:
                _train(model, own, tasks, settings, seed, check_cancel)
            except torch.OutOfMemoryError:
                raise ArcringError("adaptation ran out of memory. Lower --adapt-batch-size.") from None
    return model, own.task_rows


def _with_own_rows(trained: LoadedModel, tasks: TaskSet) -> LoadedModel:
    """A task embedding of just these tasks. Each starts from its trained row, or else from the null row."""
    keys = list(dict.fromkeys(tasks.keys))
    rows = [NULL_TASK_ROW, *(trained.task_rows.get(key, NULL_TASK_ROW) for key in keys)]
    weights = with_task_rows(trained.weights, rows)
    return replace(trained, weights=weights, task_rows={key: row for row, key in enumerate(keys, 1)})


def _train(
    model: Transformer,
    trained: LoadedModel,
    tasks: TaskSet,
    settings: AdaptationSettings,
    seed: int,
    check_cancel: CancelCheck,
) -> None:
    run, device, size = trained.settings, model.feature_embedding.device, settings.adapt_batch_size
    corpus = Corpus([(TaskSet.from_tasks(replace(task, tests=[]) for task in tasks), 1.0)], run.model.max_side)
    sampler = Sampler(corpus, run.model, replace(run.episodes, null_task_rate=0.0), seed, trained.task_rows)
    recipe = replace(
        run.optim,
        lr=settings.adapt_lr or SHARE_OF_RUN_LR * run.optim.lr,
        lr_schedule="wsd",
        warmup_steps=settings.adapt_steps // 10,
        lr_decay_share=0.5,
        final_lr_ratio=0.1,
        ema_decay=0.0,
    )
    # Small updates vanish in 16 bits, so the optimizer has weights of its own in float32.
    exact = model if model.feature_embedding.dtype == torch.float32 else trained.model(device, torch.float32)
    twins = [] if exact is model else list(zip(model.parameters(), exact.parameters(), strict=True))
    optimizer = Optimizer(exact, recipe, World(device), run.speed.precision)
    for step in range(settings.adapt_steps):
        check_cancel()
        batch = local_batch(sampler.episodes(step * size, (step + 1) * size), model.tokenizer, device)
        logits = model(batch.encoder, batch.decoder, batch.attention())
        check_cancel()
        F.cross_entropy(logits, batch.targets, ignore_index=NO_TARGET).backward()
        for rounded, weight in twins:
            assert rounded.grad is not None
            weight.grad, rounded.grad = rounded.grad.float(), None
        if not math.isfinite(optimizer.step(learning_rate(recipe, step + 1, settings.adapt_steps, 0))):
            raise UserError(f"adaptation to {some(tasks.ids)} diverged. Set --adapt-lr below {recipe.lr:g}.")
        for rounded, weight in twins:
            rounded.detach().copy_(weight.detach())
