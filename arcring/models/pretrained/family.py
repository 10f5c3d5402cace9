"""The families of --pretrained. Transformers maps a model's files, so its weights take no memory until they change."""

import copy
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from arcring.attention.huggingface import check_modules
from arcring.config.prompt import PAD, PromptFormat
from arcring.config.settings import Settings
from arcring.data.batches import Attention, Lengths
from arcring.errors import UserError
from arcring.models.adapter import add_low_rank
from arcring.models.buckets import Buckets
from arcring.models.decoder import SearchDecoder
from arcring.models.family import Activations, Decoder, Family, Weights, in_units, parameters_in, saved_buffers
from arcring.models.pretrained import attention as streams
from arcring.models.pretrained.prompt import TextAnswer, TextTokenizer
from arcring.models.pretrained.source import Source, quiet
from arcring.runtime.device import keep_freed_memory
from arcring.tasks.draws import derive_seed

FEED_FORWARD_NAMES = ("MLP", "LayerFF", "MoeBlock")
FEWEST_ONEDNN_TOKENS = 32
LARGE_MODEL_PARAMETERS = 250_000_000
LARGEST_WIDENED_BYTES = 1 << 30
"""Frozen weights that would take more in the format of the arithmetic stay as stored, and are converted as they run."""


class PretrainedFamily(Family):
    tokenizer: TextTokenizer
    can_recompute = True
    adapt_batch_size, adapt_lora_rank = 1, 16

    def __init__(self, settings: Settings) -> None:
        assert settings.model.pretrained is not None
        self.settings, self.source = settings, Source(settings.model.pretrained)
        self.prompt, config = PromptFormat.stored(settings.model.prompt_format), self.source.config
        self.base_folder, heads = self.source.folder, config.num_attention_heads
        self.head_dim = getattr(config, "head_dim", None) or getattr(config, "d_kv", config.hidden_size // heads)
        masks, max_side = streams.masks_of(config), settings.model.max_side
        self.tokenizer = TextTokenizer(self.prompt, masks, config.is_encoder_decoder, _positions(config), max_side)
        self._kind: Any = (
            transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        )

    def describe(self) -> str:
        rank = self.settings.model.lora_rank
        return f"{self.source.name}, with {f'a LoRA adapter of rank {rank}' if rank else 'all weights trained'}"

    def base_fingerprint(self) -> str:
        self._shapes  # noqa: B018  This refuses a model that the ring cannot run.
        return self.source.fingerprint()

    def _config(self) -> tuple[Any, bool]:
        """With the rates of --dropout, and whether the model has any dropout outside attention."""
        config, has_dropout = copy.deepcopy(self.source.config), False
        for key, value in config.to_dict().items():
            if isinstance(value, int | float) and key.endswith(("dropout", "pdrop", "dropout_rate", "layerdrop")):
                is_ours = not any(word in key for word in ("att", "layerdrop", "summary", "classifier"))
                setattr(config, key, self.settings.training.dropout if is_ours else 0.0)
                has_dropout |= is_ours
        return config, has_dropout

    @cached_property
    def _shapes(self) -> nn.Module:
        """The model without storage."""
        config = self._config()[0]
        config.vocab_size, config.pad_token_id = len(self.tokenizer.vocabulary), None
        with quiet(), torch.device("meta"):
            return self._adapted(self._checked(self._kind.from_config(config, attn_implementation="eager")))

    def _checked(self, model: Any) -> Any:
        try:
            check_modules(model, implementation=False)
            if getattr(model.config, "attn_logit_softcapping", None):
                raise ValueError("The ring does not support soft-capped attention scores.")
            parts = () if model.config.is_encoder_decoder else (model.config, *model.modules())
            if not all(getattr(each, "is_causal", True) for each in parts):
                raise ValueError("The ring needs a language model's attention to be causal.")
        except ValueError as error:
            raise UserError(f"--pretrained {self.source.name}: {error} Choose another model.") from None
        return model

    def plain_model(self, config: Any = None, attention: str | None = None) -> Any:
        """The model as Transformers loads it, with the vocabulary cut, and with its adapter."""
        options = {"config": config, "attn_implementation": attention, "use_safetensors": True, "dtype": "auto"}
        options["use_kernels"] = False  # Or on a GPU, Transformers would download kernels and run them.
        with quiet(), torch.random.fork_rng(devices=[]):
            model, found = self._kind.from_pretrained(self.source.folder, **options, output_loading_info=True)
            if missing := sorted(found["missing_keys"]):
                raise UserError(f"--pretrained {self.source.name} has no {missing[0]}. Give a whole language model.")
            self._cut_vocabulary(model)
            torch.default_generator.manual_seed(self.settings.training.seed % 2**64)
            return self._adapted(model)

    def _cut_vocabulary(self, model: Any) -> None:
        """A token that the model lacks starts as the mean of the tokens that spell it."""
        known, config, rows = self.source.tokenizer(), model.config, len(model.get_input_embeddings().weight)
        unknown = known.token_to_id(getattr(known.model, "unk_token", None) or "<unk>")
        roles = {self.prompt.after_output: config.eos_token_id, PAD: getattr(config, "decoder_start_token_id", None)}
        picks = []
        for text in self.tokenizer.vocabulary:
            same = [known.token_to_id(text), roles.get(text)]
            if text == PAD and config.is_encoder_decoder:
                same.reverse()
            pieces = [each for each in known.encode(text, add_special_tokens=False).ids if each != unknown]
            pieces = [each for each in same if isinstance(each, int)][:1] or pieces
            picks.append([each for each in pieces if each < rows] or [derive_seed(text, n) % rows for n in range(4)])
        cut: dict[Tensor, nn.Parameter] = {}  # Tied weights stay tied.
        for path, module in model.named_modules():
            is_table = module in (model.get_input_embeddings(), model.get_output_embeddings())
            is_table |= path.endswith("embed_tokens")
            for name, old in list(module.named_parameters(recurse=False)) if is_table else ():
                new = nn.Parameter(torch.stack([old.detach()[each].float().mean(0) for each in picks]))
                setattr(module, name, cut.setdefault(old, new))
                sizes = {"num_embeddings": len(picks), "out_features": len(picks), "padding_idx": None}
                vars(module).update({key: value for key, value in sizes.items() if key in vars(module)})
        ids = {"vocab_size": len(picks), "eos_token_id": self.tokenizer.end, "pad_token_id": self.tokenizer.pad}
        start = {"decoder_start_token_id": self.tokenizer.pad} if config.is_encoder_decoder else {"bos_token_id": None}
        config.update(ids | start)

    def _adapted(self, model: Any) -> Any:
        """The few rows that are left of the embedding and the output layer are trained too."""
        if self.settings.model.lora_rank:
            import peft  # It takes seconds.

            peft.inject_adapter_in_model(self.lora_config(), model)
            model.get_input_embeddings().requires_grad_()
            model.get_output_embeddings().requires_grad_()
        return model

    def lora_config(self) -> Any:
        import peft

        rank = self.settings.model.lora_rank
        alpha: Any = self.settings.model.lora_alpha  # PEFT asks for an integer, and takes any number.
        is_transposed = self.source.config.model_type == "gpt2"
        return peft.LoraConfig(
            r=rank, lora_alpha=alpha or rank, target_modules="all-linear", fan_in_fan_out=is_transposed
        )

    def build(self, task_rows: int) -> nn.Module:
        return self.load(task_rows, {})

    def build_to_shard(self, task_rows: int) -> nn.Module:
        return self._build(lambda block, forward: forward).train()

    def build_reference(self, task_rows: int, weights: Weights | None = None) -> nn.Module:
        model = self.plain_model(self._config()[0]).float()
        model.load_state_dict(weights or {}, strict=False)
        return model.train()

    def _build(self, wrap: Callable[[nn.Module, Callable[..., Any]], Callable[..., Any]]) -> nn.Module:
        """`wrap` gives a block its new `forward`, which --recompute then runs again as a whole."""
        config, has_dropout = self._config()
        model = self._checked(self.plain_model(config, streams.NAME))
        streams.use_streams(model, self.tokenizer.masks)
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                vars(module)["forward"] = partial(_looked_up_in_float32, module, module.forward)
            elif hasattr(module, "lora_A") and hasattr(module, "in_features"):
                vars(module)["forward"] = partial(_with_lora, module)
        rate = self.settings.training.dropout
        for block in (block for stack in _stacks(model) for block in stack):
            for part in block.children() if rate and not has_dropout else ():
                if type(part).__name__.endswith(("Attention", *FEED_FORWARD_NAMES)):
                    part.register_forward_hook(partial(_drop_out, rate))
            block.forward = wrap(block, block.forward)
        self.recompute(model, self.settings.speed.recompute)
        return model

    def recompute(self, model: nn.Module, part: str) -> None:
        for block in (block for stack in _stacks(model) for block in stack):
            for each in {"none": [], "block": [block], "feed-forward": _feed_forwards(block)}[part]:
                each.forward = partial(_recomputed, each.forward)

    def load(
        self, task_rows: int, weights: Weights, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> nn.Module:
        """With no `weights` it is the pretrained model as it is."""
        widens = self.base_size()[0] * dtype.itemsize <= LARGEST_WIDENED_BYTES
        model = self._build(lambda block, forward: forward if widens else partial(_converted, block, dtype, forward))
        frozen = self.base_weights(model)
        tensors = {name: each for name, each in model.named_parameters() if name not in frozen} | saved_buffers(model)
        if weights:
            self.require_same_tensors(tensors, {name: weight.shape for name, weight in weights.items()})
        in_blocks = {each for stack in _stacks(model) for block in stack for each in block.parameters()}
        for name, parameter in model.named_parameters():
            kind = parameter.dtype if name in frozen and parameter in in_blocks and not widens else dtype
            value = weights.get(name, parameter).detach().to(device, kind)
            torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
        for name, buffer in saved_buffers(model).items():
            buffer.data = weights.get(name, buffer).to(buffer, copy=True)
        if dtype == torch.float32 and _prefers_onednn():
            for module in (each for each in model.modules() if type(each) is nn.Linear):
                vars(module)["forward"] = partial(_linear_by_onednn, module)
        return model.to(device).train()

    def base_weights(self, model: nn.Module) -> set[str]:
        return {name for name, parameter in model.named_parameters() if not parameter.requires_grad}

    def base_size(self) -> tuple[int, int]:
        frozen = sum(each.numel() for each in self._shapes.parameters() if not each.requires_grad)
        return frozen, frozen * getattr(self.source.config.dtype, "itemsize", 4)

    def count_parameters(self, task_rows: int) -> int:
        return parameters_in([self._shapes])

    def prepare_device(self, device: torch.device) -> None:
        super().prepare_device(device)
        if self.count_parameters(1) > LARGE_MODEL_PARAMETERS:
            # Activations would split the blocks that each layer's gathered weights leave, and the heap would double.
            keep_freed_memory(largest_block=256 << 10)

    def rows_per_task(self) -> dict[str, int]:
        return {}

    def fsdp_units(self, model: nn.Module) -> list[list[nn.Module]]:
        return in_units(model, _stacks(model), self.settings.speed.fsdp_unit_size)

    def compile(self, model: nn.Module) -> None:
        for block in (block for stack in _stacks(model) for block in stack):
            for part in (*_feed_forwards(block), *(each for each in block.children() if "Norm" in type(each).__name__)):
                part.compile(dynamic=True)

    def logits(
        self, model: nn.Module, encoder: Tensor, decoder: Tensor, attention: Attention, dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        logits = streams.forward(model, encoder, decoder, attention)
        return [logits.to(torch.promote_types(logits.dtype, torch.float32))]

    def decoder(self, model: nn.Module, buckets: Buckets) -> Decoder:
        return SearchDecoder(
            partial(self.logits, model),
            lambda episodes: [TextAnswer(self.tokenizer, each) for each in episodes],
            self.tokenizer.masks,
            next(model.parameters()).device,
            buckets,
            self.settings.inference.search_threshold,
        )

    @cached_property
    def _per_token(self) -> list[tuple[int, int, int]]:
        """For the encoder and the decoder: the layers, their weights, and the features of their matrices."""
        stacks = [[], *_stacks(self._shapes)][-2:]
        matrices = [[each for block in stack for each in block.parameters() if each.dim() > 1] for stack in stacks]
        return [
            (len(stack), parameters_in(stack), sum(sum(each.shape[-2:]) for each in own))
            for stack, own in zip(stacks, matrices, strict=True)
        ]

    @cached_property
    def token_work(self) -> int:  # type: ignore[override]
        layers, weights, _ = self._per_token[1]
        return weights // (2 * layers * self.source.config.num_attention_heads * self.head_dim)

    def flops(self, lengths: Lengths) -> float:
        (encoder_layers, encoder_weights, _), (layers, weights, _) = self._per_token
        inner = self.source.config.num_attention_heads * self.head_dim
        passes = 2 if self.settings.model.lora_rank else 3
        return sum(
            2 * passes * (read * encoder_weights + written * weights)
            + 12 * inner * (encoder_layers * read**2 + layers * written * ((written + 1) / 2 + read))
            for read, written in lengths
        )

    def activations(self, model: nn.Module | None = None) -> Activations:
        config, (layers, _, features) = self.source.config, self._per_token[1]
        kept = {"none": 1.2, "feed-forward": 0.6, "block": config.hidden_size * layers / features}
        encoder, decoder = (each * (kept[self.settings.speed.recompute] + 2 / layers) for *_, each in self._per_token)
        key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return Activations((encoder, decoder), features / layers, 2 * layers * key_heads * self.head_dim)


def _positions(config: Any) -> float:
    """Beyond its original length a model may change its rotary frequencies, for all episodes of a batch at once."""
    rotary = getattr(config, "rope_parameters", None) or {}
    if rotary.get("rope_type") == "longrope":
        return rotary["original_max_position_embeddings"]
    return math.inf if config.is_encoder_decoder else getattr(config, "max_position_embeddings", math.inf)


def _stacks(model: Any) -> list[list[nn.Module]]:
    """The blocks of the encoder, if there is one, and those of the decoder."""
    lists = [list(module) for module in model.modules() if isinstance(module, nn.ModuleList)]
    return [blocks for blocks in lists if blocks and type(blocks[0]).__name__ in model._no_split_modules]


def _feed_forwards(block: nn.Module) -> list[nn.Module]:
    return [module for module in block.modules() if type(module).__name__.endswith(FEED_FORWARD_NAMES)][:1]


def _recomputed(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(partial(forward, **options), *inputs, use_reentrant=False)


def _converted(block: nn.Module, dtype: torch.dtype, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    stored = [(module._parameters, dict(module._parameters)) for module in block.modules()]
    for parameters, own in stored:
        parameters.update({name: each.to(dtype) for name, each in own.items() if each is not None})  # type: ignore[misc]
    try:
        return forward(*inputs, **options)
    finally:
        for parameters, own in stored:
            parameters.update(own)


def _prefers_onednn() -> bool:
    """On an AMD CPU with AVX-512, oneDNN multiplies large matrices twice as fast as MKL, which is torch's default."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _linear_by_onednn(layer: nn.Linear, x: Tensor) -> Tensor:
    """Only without gradients, for which autograd would keep the copy of `x`."""
    is_plain = x.is_cpu and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    if is_plain and x.dtype == torch.float32 and x.numel() >= FEWEST_ONEDNN_TOKENS * layer.in_features:
        return F.linear(x.to_mkldnn(), layer.weight, layer.bias).to_dense()
    return F.linear(x, layer.weight, layer.bias)


def _with_lora(layer: Any, x: Tensor) -> Tensor:
    """What PEFT's layer computes, with fewer passes over its output."""
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return add_low_rank(layer.base_layer(x), x, down, up, layer.scaling["default"])


def _looked_up_in_float32(table: nn.Embedding, forward: Callable[..., Tensor], *inputs: Any, **options: Any) -> Tensor:
    """A row's gradient is a sum over thousands of tokens, most of which bfloat16 would round away on a CPU."""
    dtype = table.weight.dtype
    if dtype != torch.bfloat16 or not (table.weight.requires_grad and torch.is_grad_enabled()):
        return forward(*inputs, **options)
    return _converted(table, torch.float32, forward, *inputs, **options).to(dtype)


def _drop_out(rate: float, module: nn.Module, _inputs: object, output: Any) -> Any:
    if isinstance(output, Tensor):
        return F.dropout(output, rate, module.training)
    return F.dropout(output[0], rate, module.training), *output[1:]
