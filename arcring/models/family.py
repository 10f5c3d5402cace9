"""A model family: all that training, inference, checkpoints and the dry run know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from arcring.attention.check import check_kernels
from arcring.attention.layout import split_ranges
from arcring.config.settings import Settings
from arcring.data.batches import Attention, CancelCheck, EpisodeTokenizer, Lengths
from arcring.data.episodes import Episode
from arcring.errors import UserError
from arcring.models.buckets import Buckets
from arcring.runtime.device import compute_dtype, configure_arithmetic
from arcring.tasks.task import Grid

Weights = Mapping[str, Tensor]
Queries = Sequence[tuple[Episode, Sequence[Grid]]]
"""Episodes, each with the grids to score as its answer."""


class Generated(NamedTuple):
    """The greedy answer, with its view undone. A grid is None if --augment cannot be undone on it."""

    grid: Grid | None
    log_probability: float
    runner_up: Grid | None
    """The same grid with its least certain cell in that cell's second colour."""
    margin: float
    """By how much log-probability that second colour lost."""
    others: Sequence[tuple[Grid | None, float]] = ()
    """The further grids whose probability is over --search-threshold, with their log-probabilities."""


class Decoder(Protocol):
    @property
    def captures(self) -> int:
        """The CUDA graphs that it has captured."""

    def generate(self, batches: Iterable[Sequence[Episode]], check_cancel: CancelCheck) -> Iterator[list[Generated]]:
        """Each batch's answers. It gets all batches at once, so that it can work ahead."""

    def log_probabilities(self, batches: Iterable[Queries], check_cancel: CancelCheck) -> Iterator[list[list[float]]]:
        """For each batch and episode, that of each grid."""


class Activations(NamedTuple):
    """Numbers of values for one token, from which memory is estimated where it cannot be measured."""

    saved: tuple[float, float]
    """What an encoder token and a decoder token keep for the backward pass."""
    passing: float
    """The most that a forward pass without gradients holds."""
    cached: float


class Family(ABC):
    """It holds settings and no weights, so it is cheap to make and to send to a data worker."""

    settings: Settings
    tokenizer: EpisodeTokenizer
    head_dim: int
    can_recompute: bool
    token_work: int
    """What a token costs in a layer outside attention, in query-key pairs. Layouts balance the ranks by it."""
    base_folder: Path | None = None
    """Where the pretrained model's files are."""
    adapt_batch_size, adapt_lora_rank = 16, 0
    """The defaults of test-time training."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def build(self, task_rows: int) -> nn.Module:
        """A model on the CPU with its initial weights, which depend on the seed alone."""

    def build_to_shard(self, task_rows: int) -> nn.Module:
        """As `build`. The weights may still lie in mapped files, in the format that they have there."""
        return self.build(task_rows)

    def build_reference(self, task_rows: int, weights: Weights | None = None) -> nn.Module:
        """On the CPU and in float32, with as little of arcring in it as possible, for checks and baselines."""
        return self.build(task_rows) if weights is None else self.load(task_rows, weights)

    def base_weights(self, model: nn.Module) -> set[str]:
        """The names of the weights that stay as the pretrained model has them. No checkpoint holds these."""
        return set()

    def base_size(self) -> tuple[int, int]:
        """The number of those weights, and their bytes."""
        return 0, 0

    def base_fingerprint(self) -> str | None:
        """A hash of the pretrained model's files."""
        return None

    @abstractmethod
    def load(
        self, task_rows: int, weights: Weights, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> nn.Module:
        """An unsharded model with these `weights`, whose memory it may share. Only its parameters take `dtype`."""

    @abstractmethod
    def count_parameters(self, task_rows: int) -> int:
        """Without allocating them."""

    @abstractmethod
    def rows_per_task(self) -> dict[str, int]:
        """The tensors that grow with the number of tasks, and how many rows each has for a task."""

    @abstractmethod
    def fsdp_units(self, model: nn.Module) -> list[list[nn.Module]]:
        """Groups of modules whose weights need to be whole only while the group runs."""

    @abstractmethod
    def recompute(self, model: nn.Module, part: str) -> None:
        """Make the backward pass compute this part again, as --recompute does."""

    @abstractmethod
    def compile(self, model: nn.Module) -> None: ...

    @abstractmethod
    def logits(
        self, model: nn.Module, encoder: Tensor, decoder: Tensor, attention: Attention, dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        """The model's outputs, each (decoder tokens, symbols) in float32. All get a loss, and the last one answers.

        `dtype` is that in which the parameters are used, where FSDP makes it differ from the one that they have.
        """

    @abstractmethod
    def decoder(self, model: nn.Module, buckets: Buckets) -> Decoder:
        """`model` is in evaluation mode."""

    @abstractmethod
    def flops(self, lengths: Lengths) -> float:
        """The useful arithmetic of forward and backward: no padding, no masked pairs and no recomputation."""

    @abstractmethod
    def activations(self, model: nn.Module | None = None) -> Activations:
        """With a `model` in evaluation mode, the size of its cache is measured."""

    def prepare_device(self, device: torch.device) -> None:
        """Set up the device's arithmetic, and drop the attention kernels that fail on it. It may be called again."""
        configure_arithmetic(self.settings.speed, device)
        check_kernels(device, compute_dtype(self.settings.speed.precision, device), self.head_dim)

    def with_task_rows(self, weights: Weights, rows: Sequence[int]) -> dict[str, Tensor]:
        """The same weights for another list of tasks, each of which takes over one of the present `rows`."""
        return dict(weights) | {
            name: weights[name].unflatten(0, (-1, count))[list(rows)].flatten(0, 1)
            for name, count in self.rows_per_task().items()
            if name in weights
        }

    def require_same_tensors(self, tensors: Weights, saved: Mapping[str, Sequence[int]]) -> None:
        """Refuse a checkpoint whose parameters and buffers, with the shapes `saved`, are not the model's `tensors`."""
        for name in sorted({*tensors, *saved}):
            if name not in saved or name not in tensors:
                problem = f"only the {'checkpoint' if name in saved else 'model'} has {name}"
            elif (tuple(saved[name]) or (1,)) != (tuple(tensors[name].shape) or (1,)):  # FSDP stores a scalar as (1,).
                problem = f"{name} has the shape {tuple(saved[name])} there, and {tuple(tensors[name].shape)} here"
            else:
                continue
            raise UserError(
                f"the checkpoint does not fit {self.settings.model.model_class or 'the model'}: {problem}. "
                "Use the code and the --model-args that it was trained with, or begin a new run in another --out-dir."
            )


def family_of(settings: Settings) -> Family:
    """The families import this module, and one of them needs an extra."""
    if settings.model.pretrained is None:
        from arcring.models.grid.family import GridFamily

        return GridFamily(settings)
    from arcring.models.pretrained.family import PretrainedFamily

    return PretrainedFamily(settings)


def in_units(model: nn.Module, stacks: Iterable[list[nn.Module]], size: int) -> list[list[nn.Module]]:
    """For blocks that run once and in order: runs of about `size` parameters, since each unit costs collectives."""
    return [
        blocks[part.start : part.stop]
        for blocks in (filter(None, stacks) if parameters_in([model]) > size else ())
        for part in split_ranges(len(blocks), min(len(blocks), -(-parameters_in(blocks) // size)))
    ]


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong in a checkpoint."""
    buffers = dict(model.named_buffers())
    return {name: buffers[name] for name in model.state_dict(keep_vars=True) if name in buffers} if buffers else {}


def parameters_in(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def autocast_for(model: nn.Module, dtype: torch.dtype | None = None) -> AbstractContextManager[Any]:
    """Buffers keep their format, so a model that has float32 ones needs autocast to work in bfloat16."""
    if (dtype or next(model.parameters()).dtype) != torch.bfloat16:
        return nullcontext()
    if (buffer := next((buffer for buffer in model.buffers() if buffer.is_floating_point()), None)) is None:
        return nullcontext()
    if norm := next((each for each in model.modules() if getattr(each, "track_running_stats", False)), None):
        raise UserError(
            f"{type(norm).__name__} cannot keep float32 statistics beside bfloat16 weights. Use --precision float32, "
            "or a norm of each token alone, such as nn.RMSNorm."
        )
    return torch.autocast(buffer.device.type, torch.bfloat16, cache_enabled=False)
