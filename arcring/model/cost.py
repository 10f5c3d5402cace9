"""The useful arithmetic of a training step: no padding, no masked pairs, no recomputation."""

from collections.abc import Iterable

from arcring.config.settings import ModelSettings
from arcring.data.tokenizer import Tokenizer


def training_flops(model: ModelSettings, lengths: Iterable[tuple[int, int]]) -> float:
    """Forward and backward, for episodes of these encoder and decoder lengths."""
    inner = model.heads * model.head_dim
    projection, feed_forward = model.width * inner, 3 * model.width * model.feed_forward_width
    per_encoder_token = model.encoder_layers * (4 * projection + feed_forward) + model.decoder_layers * 2 * projection
    per_decoder_token = model.decoder_layers * (6 * projection + feed_forward) + model.width * Tokenizer(model).scores
    products = 0.0
    for encoder, decoder in lengths:
        pairs = model.encoder_layers * encoder**2 + model.decoder_layers * decoder * ((decoder + 1) / 2 + encoder)
        products += encoder * per_encoder_token + decoder * per_decoder_token + 2 * inner * pairs
    return 6 * products
