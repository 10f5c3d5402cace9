"""Making and calling a model, whether it is `Transformer` or the user's --model-class.

All that a model must have is a constructor `(settings, task_rows, dropout)` and a
`forward(encoder_tokens, decoder_tokens, attention)` that gives logits. docs/extending.md describes both.
"""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from arcring.config.plugins import load_plugin
from arcring.config.settings import Settings
from arcring.data.batches import Attention
from arcring.errors import UserError
from arcring.model.blocks import Block, DecoderBlock, Projection
from arcring.model.transformer import Transformer


def build_model(settings: Settings, task_rows: int) -> nn.Module:
    """A model on the CPU with its own initial weights, which depend on the seed alone."""
    name, arguments = settings.model.model_class, (settings.model, task_rows, settings.training.dropout)
    make = Transformer if name is None else load_plugin("model_class", name)
    try:
        inspect.signature(make).bind(*arguments)
    except TypeError as error:
        raise UserError(
            f"--model-class {name} must take the arguments (settings, task_rows, dropout): {error}."
        ) from None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.training.seed % 2**64)
        model = make(*arguments)
    if not isinstance(model, nn.Module):
        raise UserError(f"--model-class {name} makes a {type(model).__name__}, but must make a torch.nn.Module.")
    if lazy := [key for key, each in model.named_parameters() if nn.parameter.is_lazy(each)]:
        raise UserError(
            f"--model-class {name} has a lazy parameter, {lazy[0]}, which cannot be sharded. Give its shape."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"--model-class {name} has no parameter to train.")
    for parameter in model.parameters():
        if not parameter.is_floating_point():
            raise UserError(f"--model-class {name} has a parameter of {parameter.dtype}. Make it a buffer.")
        parameter.data = parameter.data.float().contiguous()  # --precision decides the format in which it is used.
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    if settings.speed.recompute != "none" and not blocks:
        raise UserError(f"--recompute acts on arcring's blocks, and {name} has none. Use torch.utils.checkpoint in it.")
    for block in blocks:
        block.recompute = settings.speed.recompute
    return model


def _build_without_weights(settings: Settings, task_rows: int) -> nn.Module:
    """For its shapes. A user's model is built in full, since it may compute tensors that no checkpoint holds."""
    with torch.device("meta") if settings.model.model_class is None else nullcontext():
        return build_model(settings, task_rows)


def count_parameters(settings: Settings, task_rows: int) -> int:
    return sum(parameter.numel() for parameter in _build_without_weights(settings, task_rows).parameters())


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong in a checkpoint."""
    buffers = dict(model.named_buffers())
    return {name: buffers[name] for name in model.state_dict(keep_vars=True) if name in buffers} if buffers else {}


def load_model(
    settings: Settings,
    task_rows: int,
    weights: Mapping[str, Tensor],
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> nn.Module:
    """A plain, unsharded model that holds a copy of `weights`. Only its parameters take `dtype`."""
    model = _build_without_weights(settings, task_rows)
    tensors = dict(model.named_parameters()) | saved_buffers(model)
    require_same_tensors(settings, tensors, {name: weight.shape for name, weight in weights.items()})
    for name, tensor in tensors.items():
        is_parameter = isinstance(tensor, nn.Parameter)
        kind = dtype if is_parameter else tensor.dtype
        value = weights[name].detach().reshape(tensor.shape).to(device, kind, copy=True)
        if tensor.is_meta:
            torch.utils.swap_tensors(tensor, nn.Parameter(value))
        else:
            tensor.data = value
    return model.to(device)


def require_same_tensors(settings: Settings, tensors: Mapping[str, Tensor], saved: Mapping[str, Sequence[int]]) -> None:
    """Refuse a checkpoint whose parameters and buffers, with the shapes `saved`, are not the model's `tensors`."""
    for name in sorted({*tensors, *saved}):
        if name not in saved or name not in tensors:
            problem = f"only the {'checkpoint' if name in saved else 'model'} has {name}"
        elif (tuple(saved[name]) or (1,)) != (tuple(tensors[name].shape) or (1,)):  # FSDP stores a scalar as (1,).
            problem = f"{name} has the shape {tuple(saved[name])} there, and {tuple(tensors[name].shape)} in the model"
        else:
            continue
        raise UserError(
            f"the checkpoint does not fit {settings.model.model_class or 'the model'}: {problem}. "
            "Use the code that it was trained with, or begin a new run in another --out-dir."
        )


def rows_per_task(settings: Settings) -> dict[str, int]:
    """The tensors that grow with the number of tasks, and how many rows each has for a task."""
    if not settings.model.task_embedding:
        return {}
    one, two = (_build_without_weights(settings, count).state_dict() for count in (1, 2))
    shapes = {
        name: tensor.shape
        for name, tensor in one.items()
        if torch.is_tensor(tensor) and tensor.shape != two[name].shape
    }
    for name, shape in shapes.items():
        if two[name].shape != (2 * shape[0], *shape[1:]):
            raise UserError(f"{name} depends on task_rows, so its first dimension must be a multiple of task_rows.")
    return {name: shape[0] for name, shape in shapes.items()}


def with_task_rows(settings: Settings, weights: Mapping[str, Tensor], rows: Sequence[int]) -> dict[str, Tensor]:
    """The same model's weights for another list of tasks, each of which takes over one of the present `rows`."""
    return dict(weights) | {
        name: weights[name].unflatten(0, (-1, count))[list(rows)].flatten(0, 1)
        for name, count in rows_per_task(settings).items()
        if name in weights
    }


def keeps_methods(module: nn.Module, kind: type[nn.Module], *names: str) -> bool:
    """Whether `module` is a `kind` in which none of these methods is replaced."""
    return isinstance(module, kind) and all(
        getattr(getattr(module, name), "__func__", None) is getattr(kind, name) for name in names
    )


def supports_cache(model: nn.Module) -> TypeGuard[Transformer]:
    """Whether decoding may go block by block through `DecoderBlock.decode`, and so bypass these modules' `forward`."""

    def can_bypass(module: nn.Module, kind: type[nn.Module], *methods: str) -> bool:
        return keeps_methods(module, kind, "forward", *methods) and not (
            module._forward_hooks or module._forward_pre_hooks
        )

    return (
        isinstance(model, Transformer)
        and can_bypass(model, Transformer)
        and all(can_bypass(block, DecoderBlock, "_compute") for block in model.decoder)
        and all(
            _head_shapes(model, block, name) == {(model.settings.heads, model.settings.head_dim)}
            for block in model.decoder
            for name in ("qkv", "cross_q", "cross_kv")
        )
    )


def _head_shapes(model: Transformer, block: nn.Module, name: str) -> set[tuple[int, ...]]:
    """The (heads, head_dim) of what a projection gives. The cache holds only those of the model's settings."""
    projection = getattr(block, name)
    if type(projection) is Projection:
        return {projection.shape[1:]}
    with torch.no_grad(), autocast_for(model):
        token = model.feature_embedding.new_zeros(1, len(model.tokenizer.columns), dtype=torch.int32)
        gain = () if name == "cross_kv" else (None,)
        return {tuple(part.shape[1:]) for part in projection(*model.embed(token), *gain)}


def autocast_for(model: nn.Module, dtype: torch.dtype | None = None) -> AbstractContextManager[Any]:
    """Buffers keep their format, so a model that has float32 ones needs autocast to work in bfloat16.

    `dtype` is that in which the parameters are used. The default is the one that they have.
    """
    buffer = next((buffer for buffer in model.buffers() if buffer.is_floating_point()), None)
    if buffer is None or (dtype or next(model.parameters()).dtype) != torch.bfloat16:
        return nullcontext()
    if norm := next((each for each in model.modules() if getattr(each, "track_running_stats", False)), None):
        raise UserError(
            f"{type(norm).__name__} cannot keep float32 statistics beside bfloat16 weights. Use --precision float32, "
            "or a norm of each token alone, such as nn.RMSNorm."
        )
    return torch.autocast(buffer.device.type, torch.bfloat16, cache_enabled=False)


def run_model(
    model: nn.Module, encoder: Tensor, decoder: Tensor, attention: Attention, dtype: torch.dtype | None = None
) -> Tensor:
    """Logits in at least float32."""
    with autocast_for(model, dtype):
        logits = model(encoder, decoder, attention)
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
