"""Pretrained models of Hugging Face Transformers: causal language models, and T5 with its variants."""

from importlib.metadata import version
from importlib.util import find_spec

from arcring.errors import UserError

_INSTALLED = find_spec("transformers") and find_spec("peft")
if not _INSTALLED or [int(part) for part in version("transformers").split(".")[:2]] < [5, 27]:
    raise UserError(
        "a pretrained model needs PEFT, and Transformers 5.27 or later. "
        "In arcring's clone, run `pip install '.[transformers]'`."
    )
