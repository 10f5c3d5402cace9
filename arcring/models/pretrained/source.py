"""A pretrained model's files: finding or downloading them, checking them, and knowing them by their content."""

import hashlib
import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import tokenizers
import transformers
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from arcring.errors import UserError
from arcring.files import user_path

logger = logging.getLogger(__name__)

CONFIG, WEIGHTS, INDEX, TOKENIZER = "config.json", "model.safetensors", "model.safetensors.index.json", "tokenizer.json"
RECORD = "arcring.json"
SMALL_FILES = [CONFIG, RECORD, INDEX, "tokenizer*", "*.model", "vocab.json", "merges.txt"]
SECONDS_BETWEEN_REPORTS = 5.0
T5_KINDS = ("t5", "mt5", "umt5")
ONLY_SAFETENSORS = "Only safetensors are read, since other formats can run code. Save it with `save_pretrained`."
QUANTISED = "the model is quantised, and only full weights can be sharded and trained. Give its bfloat16 version."


class Source:
    """`name` is a folder, or else a model of the Hugging Face Hub. A whole copy in the cache needs no network."""

    def __init__(self, name: str) -> None:
        self.name = name
        if user_path(name).exists() or name.startswith((".", "/", "~")):
            self._open(user_path(name))
            return
        with suppress(UserError, errors.LocalEntryNotFoundError, errors.HFValidationError):
            self._open(Path(hub.snapshot_download(name, allow_patterns=[CONFIG, RECORD], local_files_only=True)))
            return
        # The weights come last. So a copy that has them is whole, and a model that cannot be used is refused early.
        with quiet():
            self._read_config(folder := Path(self._download(SMALL_FILES)))
            names = self._weight_names(folder)
            size = sum(each.file_size for each in self._download(names, dry_run=True) if each.will_download)
        bars = quiet() if "RANK" in os.environ else nullcontext()  # Those of several ranks would overwrite each other.
        with bars, _reporting_growth(name, folder.parents[1] / "blobs", size):
            self._download(names)
        self._open(folder)

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"--pretrained {self.name}: {cause}")

    def _download(self, patterns: list[str], **options: Any) -> Any:
        """The Hub's cache has a lock for each file, so one rank of a node downloads it and the others wait."""
        try:
            return hub.snapshot_download(self.name, allow_patterns=patterns, **options)
        except errors.GatedRepoError:
            cause = "the model is gated. Accept its terms on huggingface.co, and run `hf auth login` or set HF_TOKEN."
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            cause = "there is no such folder, and no such model on huggingface.co. If it is private, set HF_TOKEN."
        except Exception as error:  # The Hub's client passes on the errors of the libraries below it.
            cause = (
                f"there is no such folder, and the model cannot be downloaded ({error.__cause__ or error}). "
                "Check the name, the network and the disk, or copy the model here and give its folder."
            )
        raise self._refusal(cause)

    def _weight_names(self, folder: Path) -> list[str]:
        if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
            return [WEIGHTS]
        return sorted(set(self._read_json(folder / INDEX).get("weight_map", {}).values()))

    def _open(self, folder: Path) -> None:
        self.folder, self.config = folder, self._read_config(folder)
        if not ((folder / WEIGHTS).exists() or (folder / INDEX).exists()):
            raise self._refusal(f"it has no {WEIGHTS}. {ONLY_SAFETENSORS}")
        self.weight_files = [folder / name for name in self._weight_names(folder)]
        for path in self.weight_files:
            try:
                with safe_open(path, "pt") as file:
                    dtypes = {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                cause = f"is damaged ({error})" if path.exists() else "is missing"
                raise self._refusal(f"{path.name} {cause}. Copy or download the model again.") from None
            if any(dtype.startswith("F8") for dtype in dtypes):
                raise self._refusal(QUANTISED)
        if not any(next(folder.glob(name), None) for name in (TOKENIZER, "*.model", "vocab.json")):
            raise self._refusal(f"it has no {TOKENIZER}. Save the model's tokenizer in the same folder.")

    def _read_json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise self._refusal(
                f"cannot read {path.name} ({error}). Give a folder that `save_pretrained` wrote."
            ) from None

    def _read_config(self, folder: Path) -> Any:
        if (folder / "adapter_config.json").exists():
            raise self._refusal("this is an adapter. Merge it into its model first, as `arcring export` does.")
        values = self._read_json(folder / CONFIG)
        if values.get("quantization_config"):
            raise self._refusal(QUANTISED)
        if other := values.get("transformers_weights"):  # Transformers would load that file, even a pickle.
            raise self._refusal(f"{CONFIG} puts the weights in {other}, and not in {WEIGHTS}. {ONLY_SAFETENSORS}")
        if (kind := values.get("model_type", "")) not in transformers.CONFIG_MAPPING:
            raise self._refusal(
                f"Transformers {transformers.__version__} does not know the model type {kind!r}, and arcring never "
                "runs code from a model's folder. Upgrade Transformers, or choose another model."
            )
        with quiet():
            config = transformers.CONFIG_MAPPING[kind].from_dict(values)
        is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
        if not (kind in T5_KINDS or (is_causal and config.get_text_config() is config)):
            raise self._refusal(f"{kind} is neither a causal language model for text alone nor a variant of T5.")
        return config

    def tokenizer(self) -> tokenizers.Tokenizer:
        """`AutoTokenizer` may rebuild a cut tokenizer as its model's usual one, which loses tokens."""
        try:
            if (self.folder / TOKENIZER).exists():
                return tokenizers.Tokenizer.from_file(str(self.folder / TOKENIZER))
            return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False).backend_tokenizer
        except Exception as error:  # `tokenizers` raises nothing more specific.
            raise self._refusal(f"cannot read its tokenizer ({error}). Save it there as {TOKENIZER}.") from None

    def fingerprint(self) -> str:
        paths = self.folder / CONFIG, *self.weight_files
        digests = (_digest(path, (status := path.stat()).st_size, status.st_ctime_ns) for path in paths)
        return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


@contextmanager
def _reporting_growth(name: str, blobs: Path, size: int) -> Iterator[None]:
    """The progress is read from the disk, since another rank may be the one that downloads."""
    ended, start = threading.Event(), time.time()

    def report() -> None:
        while not ended.wait(SECONDS_BETWEEN_REPORTS):
            with suppress(OSError):  # A file is renamed when it is complete.
                done = sum(each.st_size for each in map(Path.stat, blobs.iterdir()) if each.st_mtime >= start)
                logger.info("downloading %s: %.1f of %.1f MB", name, done / 1e6, size / 1e6)

    logger.info("downloading %s: %.1f MB", name, size / 1e6)
    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


@contextmanager
def quiet() -> Iterator[None]:
    """Every rank would print Transformers' progress bar, and its remarks on tokens and keys that arcring replaces."""
    logs = transformers.utils.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


@cache
def _digest(path: Path, _size: int, _changed: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
