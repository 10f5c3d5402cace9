"""The stock encoder-decoder, its tokens and grid features, and the user's own models on the same tokens."""
