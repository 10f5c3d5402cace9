"""A model of Transformers on packed streams: its attention layers call the functions of an `Attention`."""

from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from arcring.attention.huggingface import check_options
from arcring.data.batches import Attention, Masks
from arcring.errors import UserError
from arcring.models.cache import CachedAttend

NAME = "arcring-streams"
"""No mask is registered under it, so Transformers makes none and never waits for the device."""


class Streams(NamedTuple):
    """Transformers cannot run on no tokens, so an empty stream gets a filler. These counts leave it out."""

    attention: Attention
    encoder_tokens: int
    decoder_tokens: int


def masks_of(config: Any) -> Masks:
    if config.is_encoder_decoder:
        return Masks(bias_reach=config.relative_attention_max_distance)
    has_window = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return Masks(window=getattr(config, "sliding_window", None) if has_window else None)


def use_streams(model: nn.Module, masks: Masks) -> None:
    """T5 would build a bias of all queries by all keys. It gets one value for each head and distance in its place."""
    for name, module in model.named_modules():
        if name.endswith("EncDecAttention"):
            vars(module).update(has_relative_attention_bias=True, compute_bias=_no_bias, reads_encoder=True)
        elif getattr(module, "has_relative_attention_bias", False):
            vars(module)["compute_bias"] = partial(_bias_by_distance, module, masks.bias_reach or 0)


def _no_bias(*_lengths: object, **_options: object) -> None:
    return None


def _bias_by_distance(module: Any, reach: int, *_lengths: object, **_options: object) -> Tensor:
    return type(module).compute_bias(module, 1, 2 * reach + 1, past_seen_tokens=reach)[0, :, 0]


def forward(model: Any, encoder: Tensor, decoder: Tensor, attention: Attention) -> Tensor:
    """(decoder tokens, vocabulary)"""
    streams = Streams(attention, len(encoder), len(decoder))
    read, written = ((each if len(each) else each.new_zeros(1, 2)).T[:, None].long() for each in (encoder, decoder))
    inputs: dict[str, Any] = {"input_ids": written[0], "position_ids": written[1]}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": read[0], "decoder_input_ids": written[0]}
        if isinstance(attention.cross, CachedAttend):  # Nothing reads the encoder's output, so it need not run.
            inputs["encoder_outputs"] = (model.get_input_embeddings()(read[0]),)
    return model(**inputs, use_cache=False, arcring_streams=streams).logits[0, : len(decoder)]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None = None,
    *,
    arcring_streams: Streams,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    is_causal: bool | None = None,
    dropout: float = 0.0,  # The ring has none on attention weights.
    sliding_window: int | None = None,  # Not every model passes it, so the configuration decides.
    **options: Any,
) -> tuple[Tensor, None]:
    """From (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim)."""
    (attention, read, written), config = arcring_streams, module.config
    attend, queries, keys, extras = attention.decoder, written, written, {"scale": scaling, "bias": position_bias}
    if getattr(module, "reads_encoder", False):
        attend, keys = attention.cross, read
    elif hasattr(module, "compute_bias"):
        attend, queries, keys = (attend, queries, keys) if module.is_decoder else (attention.encoder, read, read)
    elif not (getattr(module, "is_causal", True) if is_causal is None else is_causal) or position_bias is not None:
        raise UserError(f"--pretrained: {type(module).__name__} is not plain causal attention. Choose another model.")
    elif not getattr(config, "layer_types", None) or config.layer_types[module.layer_idx] == "sliding_attention":
        extras["window"] = masks_of(config).window
    try:
        check_options(module, options)
    except ValueError as error:
        raise UserError(f"--pretrained: {error} Choose another model.") from None
    q, k, v = (x[0, :, :count].transpose(0, 1) for x, count in ((query, queries), (key, keys), (value, keys)))
    q, k = q.to(v.dtype), k.to(v.dtype)  # Under autocast the rotary embedding has turned them into float32.
    if q.shape[2] > v.shape[2]:  # As in DeepSeek's latent attention.
        v = F.pad(v, (0, q.shape[2] - v.shape[2]))
    out = attend(q, k, v, **extras)[..., : value.shape[3]]
    return (out if queries else F.pad(out, (0, 0, 0, 0, 0, 1))).contiguous()[None], None


AttentionInterface.register(NAME, _attend)
