"""How a pretrained model's episodes are written as text. A format is only data, so it is stored with the run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields

from arcring.config.plugins import as_plugin
from arcring.errors import UserError

PAD = "<|endoftext|>"
"""An encoder-decoder's decoder also starts from it."""
_NVARC_ORDER = ("user", "assistant", PAD, "<|im_start|>", "<|im_end|>")


@dataclass(frozen=True)
class PromptFormat:
    """Each text is one token. The defaults are NVARC's, and --prompt-format names a class that sets some anew."""

    colours: Sequence[str] = tuple("0123456789")
    between_rows: str = "\n"
    start: Sequence[str] = ()
    before_input: Sequence[str] = ("<|im_start|>", "user", "\n")
    before_output: Sequence[str] = ("<|im_end|>", "<|im_start|>", "assistant", "\n")
    after_output: str = "<|im_end|>"

    @classmethod
    def stored(cls, text: str | None) -> "PromptFormat":
        """From what `as_stored` gave."""
        try:
            return cls(**json.loads(text or "{}"))
        except (ValueError, TypeError):
            raise UserError(f"the stored --prompt-format {text} is damaged. Name the format again.") from None

    @property
    def vocabulary(self) -> list[str]:
        others = [*self.start, *self.before_input, *self.before_output, self.after_output, PAD]
        known = [text for text in _NVARC_ORDER if text in others]
        return list(dict.fromkeys([*self.colours, self.between_rows, *known, *others]))


def as_stored(given: object) -> str | None:
    """The class that a command gives for --prompt-format, as JSON."""
    if isinstance(given, str) and given.startswith("{"):
        return given
    if (name := as_plugin("prompt_format", given)) is None:
        return None
    made, known = name.target(), {each.name: each.type for each in fields(PromptFormat)}
    values = {key: getattr(made, key) for key in dir(made) if not key.startswith("_")}
    for key, value in values.items():
        if key not in known:
            raise UserError(f"--prompt-format {name} sets {key}, but a format has only {', '.join(known)}.")
        texts, kind = ([value], "a token's text") if known[key] is str else (value, "a list of tokens' texts")
        if not isinstance(texts, list | tuple) or not all(text and isinstance(text, str) for text in texts):
            raise UserError(f"--prompt-format {name}: {key} is {value!r}, but must be {kind}.")
    own = PromptFormat(**values)
    if len(own.colours) != 10 or len({*own.colours, own.between_rows, own.after_output, PAD}) != 13:
        raise UserError(f"--prompt-format {name} needs 10 colours, between_rows and after_output that all differ.")
    if not own.before_output:
        raise UserError(f"--prompt-format {name} needs a token in before_output, to mark where an input ends.")
    return json.dumps(values)
