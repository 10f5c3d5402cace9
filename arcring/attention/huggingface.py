"""The ring under a causal language model of Hugging Face Transformers. See docs/transformers.md.

Importing this module registers the attention implementation "arcring".
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from arcring.attention.api import ring_attention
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
    config = _checked_config(model)
    _check_batch(input_ids, layout, labels)
    rank = _rank(layout, group)
    positions = torch.cat([torch.arange(length) for length in layout.lengths]).to(input_ids.device)
    ids, ours = layout.shard(input_ids, rank), layout.shard(positions, rank)
    inputs: dict[str, Any] = {"use_cache": False, "ring_layout": layout, "ring_group": group}
    # Transformers cannot run on no tokens, and some rotary embeddings take their frequencies from the last position.
    # One more token, at that position, serves both. It takes no part in attention, and gets no logits.
    if not len(ids) or _rotary_depends_on_length(config):
        inputs |= {"ring_filler": True, "logits_to_keep": torch.arange(len(ids), device=ids.device)}
        ids, ours = torch.cat([ids, input_ids[:1]]), F.pad(ours, (0, 1), value=max(layout.lengths) - 1)
    inputs |= {"input_ids": ids[None], "position_ids": ours[None]}
    if labels is not None:
        targets = labels.long().masked_fill(positions == 0, NO_LABEL).roll(-1)
        inputs |= {
            "shift_labels": layout.shard(targets, rank)[None],
            "num_items_in_batch": (targets != NO_LABEL).sum().clamp(min=1),
            # It only asks for a loss. It is empty so that a model that would shift a shard by itself fails.
            "labels": targets.new_empty(1, 0),
        }
    return inputs


def _rank(layout: Layout, group: dist.ProcessGroup | None) -> int:
    if layout.ring_size == 1:
        return 0
    if not dist.is_initialized() or dist.get_world_size(group) != layout.ring_size:
        raise ValueError(f"The layout needs a process group of {layout.ring_size} ranks that holds this rank.")
    return dist.get_rank(group)


def _check_batch(input_ids: Tensor, layout: Layout, labels: Tensor | None) -> None:
    if not isinstance(layout, Layout):
        raise ValueError(f"layout must be a Layout, not {type(layout).__name__}.")
    if not (tokens := sum(layout.lengths)):
        raise ValueError("The layout has no tokens.")
    for name, x in ("input_ids", input_ids), ("labels", input_ids if labels is None else labels):
        if not isinstance(x, Tensor) or x.shape != (tokens,):
            raise ValueError(
                f"{name} must be a tensor of the shape ({tokens},), with the layout's documents end to end, not "
                f"{tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__}. "
                f"For a padded batch, pass {name}[mask.bool()] and Layout.from_padding_mask(mask, ring_size)."
            )


def _checked_config(wrapped: nn.Module) -> PreTrainedConfig:
    """Refuse a model in which tokens meet anywhere but in our attention. It would see one rank's tokens only."""
    modules = list(wrapped.modules()) if isinstance(wrapped, nn.Module) else []
    model = next((each for each in modules if isinstance(each, PreTrainedModel)), None)
    if model is None:
        raise ValueError(f"model must be a model of Transformers or hold one, not {type(wrapped).__name__}.")
    config, name = model.config, type(model).__name__
    if not model.is_backend_compatible():
        raise _refusal(f"{name}, which does not hand its arguments to a registered attention implementation")
    if config.is_encoder_decoder or config.get_text_config() is not config or not model.can_generate():
        raise _refusal(f"{name}, which is not a decoder-only language model for text alone")
    if others := set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES:
        raise _refusal(f"the {' and '.join(sorted(others))} layers of {name}")
    if any(isinstance(each, nn.Conv1d) for each in modules):
        raise _refusal(f"the convolutions over tokens in {name}")
    if getattr(config, "attn_temperature_tuning", False) or any(
        hasattr(type(each), "create_position_ids_from_input_ids") for each in modules
    ):
        raise _refusal(f"{name}, which counts positions in its own way")
    if getattr(config, "output_router_logits", False):
        raise _refusal(MEANINGS["output_router_logits"])
    if config._attn_implementation != NAME:
        raise ValueError(
            f"The model's attention is {config._attn_implementation!r}, which would see only this rank's tokens. "
            f"Load it with attn_implementation={NAME!r}, or call model.set_attn_implementation({NAME!r})."
        )
    return config


def _rotary_depends_on_length(config: PreTrainedConfig) -> bool:
    rotary = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in rotary.values() if isinstance(each, dict)]
    return any(
        each.get("rope_type") in ("dynamic", "longrope") or "long_mscale" in each for each in (rotary, *by_layer_type)
    )


@dataclass(frozen=True)
class _CausalMask:
    """What a layer gets in place of a mask. Not every model tells its attention of its window in any other way."""

    window: tuple[int, int] | None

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
    for name, option in options.items():
        if name not in HARMLESS and option is not None and (isinstance(option, Tensor) or option):
            raise _refusal(MEANINGS.get(name, f"the argument {name}, which {type(module).__name__} gives it"))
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


def _refusal(what: str) -> ValueError:
    return ValueError(f"The ring does not support {what}.")


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
