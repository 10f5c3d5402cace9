"""The flags of `arcring solve`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

from arcring.config.plugins import PLUGIN_GROUPS, as_given
from arcring.config.request import only_named, parse_flags, with_portable_model
from arcring.config.settings import EpisodeSettings, InferenceSettings, LaunchSettings, check_limits, require
from arcring.config.values import Values
from arcring.errors import UserError
from arcring.files import user_path


@dataclass(frozen=True)
class AdaptationSettings:
    """Test-time training of a copy of the model on the tasks' demonstrations."""

    adapt_steps: int | Literal["auto"] = 0
    """Steps for each group of tasks, at most a billion. 0 is off. `auto` shares --time-limit among the tasks."""
    adapt_lora_rank: int | None = None
    """Train a fresh LoRA adapter of this rank, at most 65,536. 0 trains all weights. The default is 16 for a
    pretrained model, and 0 for others."""
    adapt_lr: float | None = None
    """The peak learning rate. The default is 0.0005 for an adapter, and otherwise a third of the run's --lr."""
    adapt_batch_size: int | None = None
    """Episodes per step, at most 1,000,000. The default is 1 for a pretrained model, and 16 for others."""
    adapt_tasks: int = 1
    """Tasks in a group, which share one copy of the model. If there are fewer tasks, they all form one group."""
    adapt_embedding_lr_scale: float | None = None
    """The embeddings' rate as a multiple of --adapt-lr. The default is the run's, times 10 with a task embedding."""

    def __post_init__(self) -> None:
        require(self, "adapt_steps", 0, 1_000_000_001)
        require(self, "adapt_lr", 0, above=True)
        require(self, "adapt_batch_size", 1, 1_000_001)
        require(self, "adapt_lora_rank", 0, 65_537)
        require(self, "adapt_tasks", 1)
        require(self, "adapt_embedding_lr_scale", 0)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The tasks and the model, as `arcring solve` and `arcring bench search` take them."""

    tasks: Annotated[str, tyro.conf.arg(metavar="SRC")]
    """arc1:train, arc1:eval, arc2:train, arc2:eval, a folder or a file. Solutions are used only to print scores."""
    checkpoint: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="PATH [PATH ...]")] = ()
    """A run folder, a checkpoint or an export. Several are an ensemble, whose views vote and rescore together."""
    pretrained: Annotated[str | None, tyro.conf.arg(metavar="NAME|FOLDER")] = None
    """Answer with this Transformers model. With --checkpoint, the new path of the run's base model if it has moved."""
    prompt_format: Annotated[str | None, tyro.conf.arg(metavar="MODULE:NAME")] = None
    """The prompt format of the --pretrained model. Not needed for the default (NVARC's) or for arcring's exports."""
    context_pairs: int | Literal["all"] = "all"
    """Pairs that the encoder reads. `all` is at most 10."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The blocks' number format. `auto` is bfloat16 on a GPU that is fast at it."""
    deterministic: bool = False
    """Use only kernels that repeat bit for bit on a GPU, so that adaptation does too. The CPU always does."""
    model_class: Annotated[str | None, tyro.conf.arg(metavar="MODULE:NAME")] = None
    """Your model class, if the run used one. A checkpoint never imports code, so you must name it again."""
    model_args: Annotated[tuple[str, ...], tyro.conf.arg(metavar="KEY=VALUE ...")] = ()
    """Other values for the run's --model-args. They must leave the shapes of the weights alone."""
    augment: Annotated[str | None, tyro.conf.arg(metavar="MODULE:NAME")] = None
    """Your augmentation, which you must name again if the run used one. `none` answers without it."""
    loss: Annotated[str | None, tyro.conf.arg(metavar="MODULE:NAME")] = None
    """Your loss, if the run used one. Only adaptation needs it. `none` adapts with cross-entropy."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is CUDA where there is a GPU."""
    threads: int | None = None
    """CPU threads per rank, at most 1,024. The default shares the node's cores among its ranks."""
    inference: InferenceSettings = field(default_factory=InferenceSettings)

    def __post_init__(self) -> None:
        EpisodeSettings(self.context_pairs)
        LaunchSettings(threads=self.threads)
        check_limits(asdict(self.inference) | {"threads": self.threads})
        if not (self.checkpoint or self.pretrained):
            raise UserError("name a model: a run folder, a checkpoint or an export with --checkpoint, or --pretrained.")

    def models(self, changes: Values) -> Sequence[Path | str]:
        return [user_path(path) for path in self.checkpoint] or [changes["pretrained"]]

    def changes(self, argv: Sequence[str]) -> Values:
        """The run's settings that the command `argv` overrides."""
        names = ("context_pairs", "precision", "deterministic", "model_args", "pretrained", "prompt_format")
        values = asdict(self.inference) | {name: getattr(self, name) for name in (*names, *PLUGIN_GROUPS)}
        return with_portable_model(as_given(only_named(values, argv)))


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Answer tasks and write a submission. If it is stopped, the same command again goes on from there.

    The inference options, --context-pairs and --precision default to the trained run's values, not to those
    shown here.
    """

    submission: Path
    """The file to write, in Kaggle's form. It improves as work finishes. An earlier file there becomes NAME.1."""
    candidates: Path | None = None
    """Also write each test input's candidates, with their votes and log-probabilities, to this JSON Lines file."""
    time_limit: float | None = None
    """Write the best answers so far and stop before this many seconds have passed."""
    timeout: float = LaunchSettings.timeout
    """Seconds that a rank waits for another before the job fails."""
    adaptation: AdaptationSettings = AdaptationSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        LaunchSettings(time_limit=self.time_limit, timeout=self.timeout)
        if self.adaptation.adapt_steps == "auto" and self.time_limit is None:
            raise UserError("--adapt-steps auto shares a time limit among the tasks. Add --time-limit SECONDS.")


def parse_options(argv: Sequence[str], quiet: bool = False) -> tuple[Options, Values]:
    options = parse_flags(Options, "solve", argv, quiet)
    return options, options.changes(argv)
