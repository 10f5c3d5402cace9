"""Every setting, with its default and its help text. A field's name is its flag and its key in a settings file."""

import json
import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from arcring.errors import UserError

MAX_CONTEXT_PAIRS = 10
LEAST_THRESHOLD = 1e-4
LIMITS = {
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 4096),
    **dict.fromkeys(["width", "heads", "head_dim", "feed_forward_width"], 2**24),
    **dict.fromkeys(["views", "rescore_views"], 100_000),
    "task_networks": 1000,
    "lora_rank": 65_536,
    "generate_tokens": 10**9,
    "threads": 1024,
}
"""The largest values of the counts whose cost grows with them."""
LARGEST_COUNT = 10**100
"""That of every other count. It only keeps the arithmetic inside a float."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(group: object, names: str, low: float, high: float = math.inf, *, above: bool = False) -> None:
    """Check that the numbers among the fields `names` lie from `low` (or above it) to below `high`."""
    for name in names.split():
        value = getattr(group, name)
        if isinstance(value, int | float) and not ((low < value if above else low <= value) and value < high):
            bounds = f"{'above' if above else 'at least'} {low}" + (f" and below {high}" if high < math.inf else "")
            raise UserError(f"{flag(name)} is {value}, but must be {bounds}.")


def as_toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_toml(key)}={as_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | str) else str(value)


def check_limits(values: Mapping[str, Any]) -> None:
    """For the values that a user gives. Stored ones are not checked, so that every checkpoint opens."""
    for name, value in values.items():
        if isinstance(value, int) and name != "seed" and value > (limit := LIMITS.get(name, LARGEST_COUNT)):
            stated = f"{limit:,}" if name in LIMITS else f"{limit:g}"
            raise UserError(f"{flag(name)} is {value}, but must be at most {stated}.")


@dataclass(frozen=True)
class ModelSettings:
    """The model. These are fixed for the life of a run."""

    encoder_layers: int = 15
    """Blocks in the encoder: at most 4,096."""
    decoder_layers: int = 15
    """Blocks in the decoder: at most 4,096."""
    width: int = 64
    """Size of a token's vector. This and the next three are each at most 16,777,216."""
    heads: int = 4
    """Attention heads."""
    head_dim: int = 32
    """Size of one head: an even number from 8."""
    feed_forward_width: int = 256
    """Hidden units of a feed-forward layer (SwiGLU)."""
    max_side: int = 30
    """The largest grid side. Larger grids are skipped in training and count as unsolved."""
    query_in: Literal["decoder", "encoder"] = "decoder"
    """Where the query grid goes: before the answer as the decoder's prompt, or into the encoder."""
    task_embedding: bool = False
    """Learn a vector for each task."""
    task_modulation: bool = False
    """With --task-embedding: also learn for each task a shift and a gain in every block."""
    task_gates: bool = False
    """With --task-embedding: also learn for each task a gate on every feature and a gain on every output."""
    upright_share: float = 0.0
    """With --task-embedding: learn each task a second time, never rotated or mirrored, on this share of episodes."""
    view_embedding: bool = False
    """Tell the model how an episode was rotated or mirrored, and whether it was recoloured."""
    neighbours: bool = False
    """Embed with each cell the 3x3 input cells at its place and the adjacent output cells before it."""
    reflections: bool = False
    """Embed with each cell the colours at its place when the input is rotated, mirrored, tiled or stretched."""
    objects: bool = False
    """Embed with each cell what it sees in 8 directions, and the size and rank of its colour and its component."""
    copy_head: bool = False
    """Let the output layer also choose among the colours and sizes that those three flags embed."""
    copy_init: bool = False
    """Start cross-attention able to copy the colour that it looks at, which speeds up learning from context."""
    model_class: str | None = None
    """Your own model, as MODULE:NAME. See docs/extending.md."""
    model_args: tuple[str, ...] = ()
    """Keyword arguments for --model-class, each KEY=VALUE with a TOML value, such as loops=4."""
    pretrained: str | None = None
    """Fine-tune this model of Transformers, given by its name or its folder. See docs/pretrained.md."""
    prompt_format: str | None = None
    """With --pretrained: another way to write pairs as text, as MODULE:NAME."""
    lora_rank: int = 0
    """With --pretrained: train a LoRA adapter of this rank, at most 65,536. 0 trains all weights."""
    lora_alpha: float | None = None
    """The adapter's output is scaled by this over its rank. The default is the rank."""

    def __post_init__(self) -> None:
        # One spelling, so that equal arguments are equal settings. Of two with one key the later wins.
        keywords = sorted(self.keywords.items())
        object.__setattr__(self, "model_args", tuple(f"{key}={as_toml(value)}" for key, value in keywords))
        require(self, "encoder_layers lora_rank", 0)
        require(self, "lora_alpha", 0, above=True)
        require(self, "decoder_layers width heads feed_forward_width", 1)
        require(self, "max_side", 1, 1025)
        require(self, "head_dim", 8)
        require(self, "upright_share", 0, 1)
        if self.head_dim % 2:
            raise UserError(f"--head-dim is {self.head_dim}, but rotary positions need an even number.")

    @property
    def keywords(self) -> dict[str, Any]:
        """Those of --model-args."""
        keywords: dict[str, Any] = {}
        for text in self.model_args:
            try:
                keywords |= tomllib.loads(text)
            except tomllib.TOMLDecodeError:
                raise UserError(
                    f"--model-args {text} is not KEY=VALUE with a TOML value. Write loops=4, gated=true or, with "
                    "quotes that the shell leaves in place, 'name=\"gelu\"'."
                ) from None
        return keywords

    @property
    def task_copies(self) -> int:
        return 2 if self.upright_share else 1


@dataclass(frozen=True)
class DataSettings:
    """The tasks. SRC is arc1:train, arc1:eval, arc2:train, arc2:eval, a folder or a file."""

    train_data: tuple[str, ...] = ("arc2:train",)
    """Sources to train on: SRC, or MODULE:NAME of a generator. Options follow as in SRC@max_side=10,weight=2."""
    eval_data: tuple[str, ...] = ("arc2:eval",)
    """Sets to validate and evaluate on: SRC or NAME=SRC. The default name is `eval`."""
    train_on_eval_demos: bool = False
    """Also train on the evaluation tasks' demonstration pairs, never on their test outputs."""
    eval_demo_weight: float = 1.0
    """How many times as often as a training task an evaluation task is then drawn."""
    holdout: float = 0.0
    """Training tasks to evaluate on, from each sub-folder: a share below 1, or a count. Their test pairs are never
    trained on. Their demonstrations are trained on under --train-on-eval-demos, which most presets set."""

    def __post_init__(self) -> None:
        require(self, "eval_demo_weight", 0, above=True)
        require(self, "holdout", 0)
        if self.holdout >= 1 and self.holdout % 1:
            raise UserError(f"--holdout is {self.holdout}, but must be a share below 1 or a whole number of tasks.")


@dataclass(frozen=True)
class EpisodeSettings:
    """How a task becomes an episode."""

    context_pairs: int | Literal["all"] = "all"
    """Pairs that the encoder reads. `all` is at most 10."""
    min_context_pairs: int | None = None
    """Draw each training episode's number of pairs between this and --context-pairs."""
    symmetries: Literal["dihedral", "mirror", "none"] = "dihedral"
    """Augment with all 8 rotations and reflections, with the left-right mirror only, or not at all."""
    recolour_rate: float = 1.0
    """Share of episodes whose colours are permuted."""
    augment: str | None = None
    """Your own invertible transform of an episode's grids, as MODULE:NAME. Voting undoes it."""
    small_task_bias: float = 0.0
    """Draw a task in proportion to its cells per pair to the power of minus this. At 1 all get equally many tokens."""
    null_task_rate: float = 0.02
    """Share of episodes that train the embedding for unknown tasks in place of their own."""

    def __post_init__(self) -> None:
        require(self, "context_pairs", 0, MAX_CONTEXT_PAIRS + 1)
        require(self, "min_context_pairs", 0)
        require(self, "null_task_rate", 0, 1)
        require(self, "small_task_bias", 0, 4)
        if not 0 <= self.recolour_rate <= 1:
            raise UserError(f"--recolour-rate is {self.recolour_rate}, but must be from 0 to 1.")

    @property
    def most_context_pairs(self) -> int:
        return MAX_CONTEXT_PAIRS if self.context_pairs == "all" else self.context_pairs


@dataclass(frozen=True)
class TrainingSettings:
    """The length of a run and the size of its steps."""

    epochs: int = 5000
    """Length of the run. An epoch is as many episodes as there are tasks."""
    steps: int | None = None
    """Length in optimizer steps. Wins over the other lengths."""
    train_minutes: float | None = None
    """Length as training time. The run measures its pace, and then fixes its number of steps."""
    train_tokens: float | None = None
    """Length as the steps that hold about this many tokens, so that other data takes a similar time."""
    steps_per_epoch: int | None = None
    """End each epoch after at most this many steps."""
    batch_size: int = 10
    """Episodes per micro-batch over the whole job, whatever the number of ranks."""
    grad_accum: int | Literal["epoch"] = 1
    """Micro-batches per optimizer step. `epoch` takes one step on the whole data set."""
    loss: str | None = None
    """Your own loss with named terms, as MODULE:NAME, in place of cross-entropy."""
    dropout: float = 0.2
    """Dropout on the embeddings and on each residual branch. With --pretrained the default is 0."""
    seed: int = 0
    """Decides the initial weights, the episodes and the dropout masks."""
    max_bad_steps: int = 5
    """Fail after this many steps in a row with a non-finite gradient. Each is skipped."""

    def __post_init__(self) -> None:
        require(self, "epochs steps train_tokens steps_per_epoch batch_size grad_accum max_bad_steps", 1)
        require(self, "train_minutes", 0, 1e9, above=True)
        require(self, "dropout", 0, 1)


@dataclass(frozen=True)
class OptimizerSettings:
    """The optimizer and its rate."""

    optimizer: Literal["adamw", "muon", "normuon"] = "adamw"
    """Muon and NorMuon update the blocks' matrices, at AdamW's scale, and leave the rest to AdamW."""
    lr: float = 1e-4
    """The peak learning rate."""
    embedding_lr_scale: float = 1.0
    """The embeddings' rate as a multiple of --lr."""
    lr_schedule: Literal["step", "constant", "cosine", "wsd"] = "step"
    """How the rate falls after the warm-up. `wsd` holds it, then lowers it linearly."""
    warmup_steps: int = 0
    """Steps over which the rate rises from zero."""
    final_lr_ratio: float = 0.1
    """No schedule decays below this share of --lr."""
    lr_step_epochs: int = 100
    """The `step` schedule: epochs between decays."""
    lr_decay_rate: float = 0.8
    """The `step` schedule: the factor of each decay."""
    lr_decay_share: float = 0.2
    """The `wsd` schedule: the share of the run, at its end, over which the rate falls."""
    beta1: float = 0.9
    """AdamW's decay of the first moment."""
    beta2: float = 0.95
    """AdamW's and NorMuon's decay of the second moment."""
    epsilon: float = 1e-8
    """Added to AdamW's denominator."""
    muon_momentum: float = 0.95
    """Muon's Nesterov momentum."""
    weight_decay: float = 0.01
    """Decoupled weight decay. Embeddings are not decayed."""
    gate_sparsity: float = 0.05
    """With --task-gates: each step moves every gate towards zero by this share of the embeddings' rate."""
    grad_clip: float = 1.0
    """Scale the gradient down to this norm. 0 turns clipping off."""
    ema_decay: float = 0.0
    """Keep a moving average of the weights with this decay, and evaluate that. 0 turns it off."""
    optimizer_dtype: Literal["float32", "bfloat16"] = "float32"
    """How the optimizer's moments are kept between steps."""
    sparse_task_updates: bool = False
    """Update a task's own weights only in the steps that draw it. For many thousands of tasks."""

    def __post_init__(self) -> None:
        require(self, "lr embedding_lr_scale warmup_steps weight_decay gate_sparsity grad_clip final_lr_ratio", 0)
        require(self, "epsilon lr_step_epochs lr_decay_rate lr_decay_share", 0, above=True)
        require(self, "beta1 beta2 muon_momentum ema_decay", 0, 1)
        for name in ("final_lr_ratio", "lr_decay_rate", "lr_decay_share"):
            if getattr(self, name) > 1:
                raise UserError(f"{flag(name)} is {getattr(self, name)}, but must be at most 1.")


@dataclass(frozen=True)
class EvaluationSettings:
    """When to validate (teacher-forced) and when to evaluate (by generation). Each also runs after the last step."""

    eval_freq: int | Literal["auto", "end"] = "auto"
    """Epochs between validations. `auto` keeps them to a twentieth of the run, `end` has only the last, 0 has none."""
    eval_every_steps: int | None = None
    """Steps between validations: in place of `auto`, or besides a number of epochs."""
    test_epochs: int | Literal["auto", "end"] = "auto"
    """Epochs between evaluations. `auto` keeps them to a twentieth of the run, `end` has only the last, 0 has none."""
    test_every_steps: int | None = None
    """Steps between evaluations: in place of `auto`, or besides a number of epochs."""
    eval_max_tasks: int | None = None
    """Use a fixed subset of this many tasks of each evaluation set."""

    def __post_init__(self) -> None:
        require(self, "eval_freq test_epochs eval_every_steps test_every_steps", 0)
        require(self, "eval_max_tasks", 1)


@dataclass(frozen=True)
class InferenceSettings:
    """How answers are generated and chosen."""

    views: int = 8
    """Augmented views under which each test input is answered: at most 100,000. The answers vote."""
    search_threshold: float | None = None
    """Under each view, every grid with a probability over this gets a vote too. It is from 0.0001 to 1."""
    rescore_views: int = 0
    """Views under which the leading answers' likelihood is then averaged: at most 100,000. 0 goes by votes alone."""
    rescore_candidates: int = 4
    """How many of the leading answers are rescored. Only distinct answers count, so a large number costs no more."""
    task_networks: int = 0
    """Small networks that are trained on each task alone when it is answered, and vote too: at most 1,000."""
    model_vote_weight: float = 0.15
    """What the model's views weigh together, where all task networks weigh 1 if they are certain."""
    use_ema: bool = True
    """Use the averaged weights where they exist."""
    generate_tokens: int | None = None
    """Tokens that one rank holds in a batch of generation: at most 1,000,000,000. The default suits the device."""

    def __post_init__(self) -> None:
        require(self, "views generate_tokens", 1)
        require(self, "rescore_views task_networks model_vote_weight", 0)
        require(self, "rescore_candidates", 2)
        if self.search_threshold is not None and not LEAST_THRESHOLD <= self.search_threshold <= 1:
            raise UserError(
                f"--search-threshold is {self.search_threshold}, but must be from {LEAST_THRESHOLD} to 1, since a "
                "search with the threshold P can take 1/P branches. `none` turns the search off."
            )


@dataclass(frozen=True)
class SavingSettings:
    """When to save and what to keep."""

    save_freq: int = 1
    """Epochs between saves. 0 turns them off."""
    save_every_steps: int | None = None
    """Also save every so many steps."""
    save_every_minutes: float = 10.0
    """Also save when the last save is this old. 0 turns that off."""
    keep_last: int = 3
    """Checkpoints to keep. -1 keeps all."""
    keep_every: int | None = None
    """Keep every Mth checkpoint for good."""
    keep_best: Literal["loss", "top1", "solved", "score", "per_output", "fully_solved"] | None = None
    """Keep the checkpoint that is best by this metric on the first evaluation set, behind the link `best`."""
    background_save: bool = True
    """Write checkpoints while training goes on."""

    def __post_init__(self) -> None:
        require(self, "save_freq save_every_steps save_every_minutes", 0)
        require(self, "keep_every", 1)
        if self.keep_last < 1 and self.keep_last != -1:
            raise UserError(f"--keep-last is {self.keep_last}, but must be at least 1, or -1 to keep all.")


@dataclass(frozen=True)
class LoggingSettings:
    """What is logged, and where."""

    log_every_steps: int = 1
    """Steps between `train` lines."""
    optimizer_stats: bool = False
    """Also log the norms of the weights and of their update."""
    tensorboard: bool = False
    """Write TensorBoard events, under $LOSSY_ARTIFACT_PATH when that is set."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project."""

    def __post_init__(self) -> None:
        require(self, "log_every_steps", 1)


@dataclass(frozen=True)
class SpeedSettings:
    """Trades between speed, memory and rounding."""

    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The blocks' number format. `auto` is bfloat16 on a GPU that is fast at it. Logits and loss are float32."""
    tf32: bool = True
    """Let a GPU multiply float32 matrices in TF32."""
    recompute: Literal["none", "feed-forward", "block"] = "none"
    """Activation checkpointing: what the backward pass computes again to save memory."""
    reshard_after_forward: bool = True
    """Free an FSDP unit's whole weights between its forward and its backward pass. Without this, the frozen weights
    under a LoRA adapter are not sharded at all."""
    fsdp_unit_size: int = 8_000_000
    """Parameters to gather into one FSDP unit. A smaller model is one unit."""
    token_budget: int | None = None
    """Split a micro-batch that would put more tokens than this on a rank. The result is the same."""
    compile: bool = False
    """Fuse the work between attention calls with torch.compile."""
    deterministic: bool = False
    """Use only kernels that repeat bit for bit on a GPU. The CPU always does."""

    def __post_init__(self) -> None:
        require(self, "fsdp_unit_size token_budget", 1)


@dataclass(frozen=True)
class LaunchSettings:
    """Settings of this launch. They are never taken from a checkpoint."""

    config: str | None = None
    """A preset (tiny, demo, cpu, cpu-full, 1d, gpu-20, gpu, arc2, finetune, ...) or a TOML file. Flags win over it."""
    out_dir: str | None = None
    """The run folder. The default is $CHECKPOINT_ARTIFACT_PATH, else `checkpoints`."""
    results_dir: str | None = None
    """Where submissions and scores go. The default is `results` in the run folder."""
    eval_only: bool = False
    """Validate and evaluate a checkpoint, and change none."""
    checkpoint: str | int | None = None
    """For --eval-only: a step of the run or `best`, or the path of a run folder, a checkpoint or an export."""
    init_from: str | None = None
    """Start a new run from the weights of this run folder, checkpoint or export."""
    rewind: int | str | None = None
    """Go back to the checkpoint of this step, or to 0, and keep later work aside. It acts once; STEP:2 acts again."""
    time_limit: float | None = None
    """Save and stop before this many seconds have passed."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is CUDA where there is a GPU."""
    ring_size: int | None = None
    """Ranks that share sequences. The rest of the world is data parallel. The default is one node's ranks."""
    layout: Literal["balanced", "zigzag", "contiguous"] = "balanced"
    """Which rank of a ring holds which tokens. All give the same result."""
    cpu_offload: bool = True
    """Keep the sharded weights, gradients and optimizer in host memory."""
    threads: int | None = None
    """CPU threads per rank: at most 1,024. The default shares the node's cores among its ranks."""
    data_workers: int | None = None
    """Processes per rank that prepare batches: at most 256. The default is 0 on a CPU, and by the cores on a GPU."""
    timeout: float = 600.0
    """Seconds that a rank waits for another before the job fails."""
    dry_run: bool = False
    """Print the plan of the run, with its peak memory and its training time on this machine, and stop."""
    json: bool = False
    """With --dry-run: print one JSON object."""
    profile: bool = False
    """Write a torch profiler trace of a few steps to `profile` in the run folder."""

    def __post_init__(self) -> None:
        require(self, "ring_size threads", 1)
        require(self, "data_workers", 0, 257)
        require(self, "time_limit timeout", 0, above=True)
        if self.rewind is not None and not re.fullmatch(r"[0-9]{1,100}(:[0-9]+)?", str(self.rewind)):
            raise UserError(f"--rewind is {self.rewind!r}, but must be a step, as in 500, or as in 500:2.")


@dataclass(frozen=True)
class Settings:
    """Train an encoder-decoder transformer on ARC tasks. The same command again resumes the run.

    The flags that most runs need:
      --config NAME       A preset (demo, cpu-full, gpu-20, gpu, arc2, ...) or a TOML file.
      --out-dir DIR       The run folder.
      --train-data SRC    The tasks to train on: arc1:train, arc2:train, a folder or a file.
      --eval-data SRC     The tasks to score.
      --train-minutes M   The length of the run as training time, or
      --steps N           as optimizer steps.
      --batch-size N      Episodes in a batch, over all ranks.
      --lr RATE           The peak learning rate.
      --pretrained NAME   A model of Transformers to fine-tune, or
      --model-class M:N   a model of your own.
      --dry-run           Foretell the memory and the time, and stop.
      --eval-only         Score the latest checkpoint.

    All flags follow, by subject. `none` unsets an optional one.
    """

    launch: LaunchSettings = LaunchSettings()
    data: DataSettings = DataSettings()
    episodes: EpisodeSettings = EpisodeSettings()
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    optim: OptimizerSettings = OptimizerSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    inference: InferenceSettings = InferenceSettings()
    saving: SavingSettings = SavingSettings()
    logging: LoggingSettings = LoggingSettings()
    speed: SpeedSettings = SpeedSettings()
