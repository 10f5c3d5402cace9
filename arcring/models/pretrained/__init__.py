"""Pretrained models of Hugging Face Transformers: causal language models, and T5 with its variants."""

from importlib.util import find_spec

from arcring.errors import UserError

if not (find_spec("transformers") and find_spec("peft")):
    raise UserError(
        "--pretrained needs Transformers and PEFT. In arcring's clone, run `pip install '.[transformers]'`."
    )
