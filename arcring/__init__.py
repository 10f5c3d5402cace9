"""Train encoder-decoder transformers on ARC-AGI with FSDP2 and exact ring attention."""

__version__ = "0.1.0"
