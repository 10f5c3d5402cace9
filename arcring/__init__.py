"""Train encoder-decoder transformers on ARC-AGI with FSDP2 and exact ring attention."""

import importlib
from typing import Any

__version__ = "0.1.0"
__all__ = ["ArcringError", "Solver", "Tokenizer", "Transformer", "UserError", "__version__", "fit"]

# Imported on use: the commands must catch signals, or finish, before torch is loaded. Their types are in the stub.
_MODULES = {
    "ArcringError": "arcring.errors",
    "UserError": "arcring.errors",
    "Solver": "arcring.inference.solver",
    "Tokenizer": "arcring.models.grid.tokenizer",
    "Transformer": "arcring.models.grid.transformer",
    "fit": "arcring.training.job",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'arcring' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
