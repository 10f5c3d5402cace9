"""The ring under a causal language model of Hugging Face Transformers. See docs/transformers.md.

Importing this module registers the attention implementation "arcring", and makes every model of Transformers check
that it can take the inputs of `shard_inputs` when it is called with them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from arcring.attention.api import ring_attention
from arcring.attention.exchange import Agreement, digest, place_in
from arcring.attention.layout import Layout

try:
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
except ModuleNotFoundError as error:
    error.add_note("Install the extra: pip install 'arcring[transformers]'.")
    raise

__all__ = ["shard_inputs"]

NAME = "arcring"
NO_LABEL = -100
LAYER_TYPES = {"full_attention", "sliding_attention"}

# A model hands its own keywords on to its attention. Any other that is set is refused, since it may change the result.
HARMLESS = {"position_ids", "shift_labels", "num_items_in_batch", "output_hidden_states", "return_dict"}
HARMLESS |= {"ring_tokens", "ring_wrappers"}  # These are for `_call`.
MEANINGS = {
    "dropout": "attention dropout. Set the model's attention dropout to 0",
    "softcap": "soft-capped attention scores",
    "s_aux": "attention sinks",
    "position_bias": "a bias on the attention scores",
    "use_cache": "a key-value cache. Leave use_cache=False",
    "output_attentions": "output_attentions, since it never forms the attention weights",
    "output_router_logits": "the router's balancing loss, which needs all tokens. Set output_router_logits=False",
}


def shard_inputs(
    model: nn.Module,
    input_ids: Tensor,
    layout: Layout,
    labels: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> dict[str, Any]:
    """This rank's keyword arguments for `model`. Every rank of `group` passes the same whole batch.

    `input_ids` and `labels` are (tokens,): the documents of `layout`, end to end. Labels are not shifted, and -100
    leaves one out. The model's `logits` are then this rank's rows, and the ranks' `loss` adds up to the mean loss.
    """
    if not isinstance(layout, Layout):
        raise ValueError(f"layout must be a Layout, not {type(layout).__name__}.")
    tokens = [x.tolist() if isinstance(x, Tensor) else None for x in (input_ids, labels)]
    agreement = Agreement(group, layout.ring_size, layouts=layout._digest, options="shard_inputs", tokens=tokens)
    with agreement.checking():
        wrappers, config = _unwrap(model)
        _check_batch(input_ids, layout, labels)
        needs_filler = _check_rotary(config, layout)
    agreement.wait()
    rank = place_in(agreement.group)
    positions = torch.cat([torch.arange(length) for length in layout.lengths]).to(input_ids.device)
    ids, ours = layout.shard(input_ids, rank), layout.shard(positions, rank)
    inputs: dict[str, Any] = {"use_cache": False, "ring_layout": layout, "ring_group": group, "ring_wrappers": wrappers}
    # Transformers cannot run on no tokens, and some rotary embeddings take their frequencies from the last position.
    # One more token, at that position, serves both. It takes no part in attention, and gets no logits.
    if not len(ids) or needs_filler:
        inputs |= {"ring_filler": True, "logits_to_keep": torch.arange(len(ids), device=ids.device)}
        ids, ours = torch.cat([ids, input_ids[:1]]), F.pad(ours, (0, 1), value=max(layout.lengths) - 1)
    inputs |= {"input_ids": ids[None], "position_ids": ours[None], "ring_tokens": len(ids)}
    if labels is not None:
        targets = labels.long().masked_fill(positions == 0, NO_LABEL).roll(-1)
        inputs |= {
            "shift_labels": layout.shard(targets, rank)[None],
            "num_items_in_batch": (targets != NO_LABEL).sum().clamp(min=1),
            # It only asks for a loss. It is empty so that a model that would shift a shard by itself fails.
            "labels": targets.new_empty(1, 0),
        }
    return inputs


def _check_batch(input_ids: Tensor, layout: Layout, labels: Tensor | None) -> None:
    if not (tokens := sum(layout.lengths)):
        raise ValueError("The layout has no tokens.")
    for name, x in ("input_ids", input_ids), ("labels", input_ids if labels is None else labels):
        if not isinstance(x, Tensor) or x.shape != (tokens,):
            raise ValueError(
                f"{name} must be a tensor of the shape ({tokens},), with the layout's documents end to end, not "
                f"{tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__}. "
                f"For a padded batch, pass {name}[mask.bool()] and Layout.from_padding_mask(mask, ring_size)."
            )


def _unwrap(wrapped: nn.Module) -> tuple[str, PreTrainedConfig]:
    """The names of the wrappers, and the configuration of the model inside them."""
    modules = dict(wrapped.named_modules()) if isinstance(wrapped, nn.Module) else {}
    path = next((path for path, each in modules.items() if isinstance(each, PreTrainedModel)), None)
    if path is None:
        raise ValueError(f"model must be a model of Transformers or hold one, not {type(wrapped).__name__}.")
    model: Any = modules[path]
    config = model.config
    if config.is_encoder_decoder or config.get_text_config() is not config or not model.can_generate():
        raise _refusal(f"{type(model).__name__}, which is not a decoder-only language model for text alone")
    check_modules(wrapped)
    wrappers = [each for name, each in modules.items() if name != path and (not name or path.startswith(f"{name}."))]
    return " around ".join(type(each).__name__ for each in wrappers), config


def check_modules(model: nn.Module, implementation: bool = True) -> None:
    """Refuse a model in which tokens meet anywhere but in our attention. It would see one rank's tokens only."""
    for module in model.modules():
        name, config = type(module).__name__, module.config if isinstance(module, PreTrainedModel) else None
        if isinstance(module, nn.Conv1d):
            raise _refusal(f"the convolutions over tokens in {type(model).__name__}")
        if isinstance(getattr(module, "sinks", None), Tensor):
            raise _refusal(MEANINGS["s_aux"])
        for adapter in (vars(module).get("peft_config") or vars(module).get("_peft_config") or {}).values():
            if adapter.is_prompt_learning:
                raise _refusal(f"PEFT's {type(adapter).__name__}, which adds virtual tokens on every rank")
            if getattr(adapter, "alora_invocation_tokens", None):
                raise _refusal("PEFT's activated LoRA (alora_invocation_tokens), which searches one rank's tokens only")
        if isinstance(module, PreTrainedModel):
            if not (module.is_backend_compatible() or module.config.is_encoder_decoder):
                raise _refusal(f"{name}, which does not hand its arguments to a registered attention implementation")
            if others := set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES:
                raise _refusal(f"the {' and '.join(sorted(others))} layers of {name}")
            if getattr(config, "output_router_logits", False):
                raise _refusal(MEANINGS["output_router_logits"])
            if implementation:
                _check_implementation(module)
        own_positions = hasattr(type(module), "create_position_ids_from_input_ids")
        if own_positions or getattr(config, "attn_temperature_tuning", False):
            raise _refusal(f"{name}, which counts positions in its own way")


def _check_implementation(model: PreTrainedModel) -> None:
    if (found := model.config._attn_implementation) != NAME:
        raise ValueError(
            f"The attention of {type(model).__name__} is {found!r}, which would see only this rank's tokens. Load "
            f"every model that gets the inputs of shard_inputs with attn_implementation={NAME!r}, or call "
            f"model.set_attn_implementation({NAME!r})."
        )


def _check_rotary(config: PreTrainedConfig, layout: Layout) -> bool:
    """Whether the rotary frequencies depend on the length. A batch has one set, so its documents must agree on it."""
    rotary, depends = getattr(config, "rope_parameters", None) or {}, False
    lengths = [length for length in layout.lengths if length]
    for each in rotary, *(each for each in rotary.values() if isinstance(each, dict)):  # Those of each layer type.
        if each.get("rope_type") == "dynamic":
            limit, alike = config.max_position_embeddings, min(lengths) == max(lengths)
        elif each.get("rope_type") == "longrope" or "long_mscale" in each:
            limit = each["original_max_position_embeddings"]
            alike = min(lengths) > limit
        else:
            continue
        if max(lengths) > limit and not alike:
            raise _refusal(
                f"documents of {min(lengths)} and {max(lengths)} tokens in one batch of a model with "
                f"{each['rope_type']} rotary embeddings, since they need different frequencies. Give each document of "
                f"over {limit} tokens a batch of its own"
            )
        depends = True
    return depends


def _call(model: PreTrainedModel, *args: Any, **inputs: Any) -> Any:
    """Only here is it known which model gets the inputs, and what its wrappers have made of them."""
    if (layout := inputs.get("ring_layout")) is None or "ring_tokens" not in inputs:
        return _plain_call(model, *args, **inputs)
    _check_implementation(model)
    given = next(x for x in (*args[:1], inputs.get("input_ids"), inputs.get("inputs_embeds")) if x is not None)
    if given.shape[1] != inputs["ring_tokens"] or inputs.get("position_ids") is None:
        raise _refusal(
            f"{inputs['ring_wrappers'] or 'a caller'}, which adds or removes tokens, or drops their position_ids, on "
            "each rank. Add tokens to the whole documents instead, before shard_inputs"
        )
    if torch.compiler.is_compiling():
        return _plain_call(model, *args, **inputs)
    check_modules(model)
    if _check_rotary(model.config, layout) and not inputs.get("ring_filler"):
        raise ValueError(f"These inputs were made for another model. Call shard_inputs for {type(model).__name__} too.")
    if layout.ring_size == 1 or not model.training:
        return _plain_call(model, *args, **inputs)
    with _own_random_numbers(given.device, dist.get_rank()):
        return _plain_call(model, *args, **inputs)


@contextmanager
def _own_random_numbers(device: torch.device, rank: int) -> Iterator[None]:
    """Ranks that share a seed get independent dropout masks, and afterwards still draw the same batches."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    before = generator.get_state()
    seeded = generator.manual_seed(digest((before.numpy().tobytes(), rank))).get_state()
    try:
        yield
    finally:
        used = not torch.equal(generator.get_state(), seeded)
        generator.set_state(before)
        if used:  # The next call needs another seed.
            torch.rand(1, generator=generator, device=generator.device)


@dataclass(frozen=True)
class _CausalMask:
    """What a layer gets in place of a mask. Not every model tells its attention of its window in any other way."""

    window: tuple[int, int] | None

    def __getitem__(self, index: object) -> Self:
        """Gemma 4 selects the rows whose logits it keeps."""
        if not all(each in (slice(None), slice(0, None)) for each in (index if isinstance(index, tuple) else [index])):
            raise _refusal("a model that selects a part of its mask. Leave logits_to_keep as it is")
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The ring does not support a model that reads the {name} of its mask, since it has none.")


def _mask(
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    device: torch.device,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    **options: Any,
) -> _CausalMask:
    if attention_mask is not None and not attention_mask.all():
        raise _refusal("a padding mask. Leave the padding out with Layout.from_padding_mask")
    if kv_length != q_length:
        raise _refusal("a key-value cache. To generate, call model.set_attn_implementation('sdpa')")
    if use_vmap:  # Transformers sets it when a model combines the mask with a function of its own.
        raise _refusal("a mask of the model's own")
    if "allow_is_bidirectional_skip" in options:
        raise _refusal("a bidirectional mask")
    if not torch.compiler.is_compiling():  # A graph cannot branch on values.
        rows = torch.arange(q_length - 1, device=device)
        if mask_function(0, 0, rows, rows + 1).any():
            raise _refusal("a mask with bidirectional parts, such as a prefix")
    return _CausalMask(None if local_size is None else (local_size - 1, 0))


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    sliding_window: int | None = None,  # As in SDPA, the mask decides these two.
    is_causal: bool | None = None,
    ring_layout: Layout | None = None,
    ring_group: dist.ProcessGroup | None = None,
    ring_filler: bool = False,
    **options: Any,
) -> tuple[Tensor, None]:
    """From (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim)."""
    if ring_layout is None:
        raise ValueError(
            "The ring got no layout. Call model(**shard_inputs(model, input_ids, layout)), on a model that hands its "
            "keywords on to its attention. To generate, call model.set_attn_implementation('sdpa')."
        )
    check_options(module, options)
    if not isinstance(attention_mask, _CausalMask):
        raise _refusal("a mask other than the causal or sliding-window one that Transformers makes")
    if len(query) != 1:
        raise _refusal(f"a batch of {len(query)} rows. Pack the documents into one")
    q, k, v = (x[0, :, : -1 if ring_filler else None].transpose(0, 1) for x in (query, key, value))
    if torch.is_autocast_enabled(q.device.type):  # The rotary embedding has turned q and k into float32.
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    if q.shape[2] > v.shape[2]:  # As in DeepSeek's latent attention.
        v = F.pad(v, (0, q.shape[2] - v.shape[2]))
    out = ring_attention(
        q, k, v, ring_layout, ring_layout, True, ring_group, scale=scaling, window=attention_mask.window
    )[..., : value.shape[3]]
    return (F.pad(out, (0, 0, 0, 0, 0, 1)) if ring_filler else out.contiguous())[None], None


def check_options(module: nn.Module, options: dict[str, Any]) -> None:
    for name, option in options.items():
        if name not in HARMLESS and option is not None and (isinstance(option, Tensor) or option):
            raise _refusal(MEANINGS.get(name, f"the argument {name}, which {type(module).__name__} gives it"))


def _refusal(what: str) -> ValueError:
    return ValueError(f"The ring does not support {what}.")


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
# Transformers has no hook for this, and its other attention implementations ignore keywords that they do not know.
_plain_call, PreTrainedModel.__call__ = PreTrainedModel.__call__, _call  # type: ignore[method-assign]
