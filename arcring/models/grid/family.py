"""The family of `Transformer` and of the user's --model-class. docs/extending.md says what such a class must have."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from arcring.config.plugins import load_plugin
from arcring.config.settings import Settings
from arcring.data.augmentation import COLOURS
from arcring.data.batches import Attention, Lengths, local_batch
from arcring.data.episodes import Episode
from arcring.errors import UserError
from arcring.models.buckets import Buckets
from arcring.models.decoder import SearchDecoder
from arcring.models.family import (
    Activations,
    Decoder,
    Family,
    Weights,
    autocast_for,
    in_units,
    parameters_in,
    saved_buffers,
)
from arcring.models.grid.answer import grid_answers
from arcring.models.grid.layers import Projection, at_least_float32
from arcring.models.grid.one_shot import OneShotDecoder
from arcring.models.grid.tokenizer import OneShotTokenizer, Tokenizer
from arcring.models.grid.transformer import Block, Transformer


class GridFamily(Family):
    tokenizer: Tokenizer

    def __init__(self, settings: Settings) -> None:
        self.settings, self.head_dim, self._name = settings, settings.model.head_dim, settings.model.model_class
        self._make: Callable[..., Any] = Transformer if self._name is None else load_plugin("model_class", self._name)
        made = self._make.func if isinstance(self._make, partial) else self._make
        self.tokenizer = (OneShotTokenizer if getattr(made, "one_shot", False) else Tokenizer)(settings.model)
        self.can_recompute = inspect.isclass(made) and issubclass(made, Transformer)
        shape, inner = settings.model, settings.model.heads * self.head_dim
        self.token_work = shape.width * (4 * inner + 3 * shape.feed_forward_width) // (2 * inner)
        if settings.inference.search_threshold is not None and not self.tokenizer.masks.causal:
            raise self._refusal("writes all cells at once, so it cannot search. Give --search-threshold none.")

    def describe(self) -> str:
        model = self.settings.model
        layers = f"{model.encoder_layers} encoder and {model.decoder_layers} decoder layers of width {model.width}"
        return f"{self._name or 'a transformer'} with {layers}"

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"--model-class {self._name} {cause}")

    def build(self, task_rows: int) -> nn.Module:
        settings = self.settings
        arguments, keywords = (settings.model, task_rows, settings.training.dropout), settings.model.keywords
        try:
            inspect.signature(self._make).bind(*arguments, **keywords)
        except TypeError as error:
            wanted = ", ".join(["settings", "task_rows", "dropout", *(f"{key}=..." for key in keywords)])
            raise self._refusal(f"must take the arguments ({wanted}): {error}.") from None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.training.seed % 2**64)
            model = self._make(*arguments, **keywords)
        self._check(model)
        for parameter in model.parameters():
            parameter.data = parameter.data.float().contiguous()  # --precision decides the format in which it is used.
        self.recompute(model, settings.speed.recompute)
        return model

    def recompute(self, model: nn.Module, part: str) -> None:
        for module in model.modules():
            if isinstance(module, Block):
                module.recompute = part

    def _check(self, model: object) -> None:
        if not isinstance(model, nn.Module):
            raise self._refusal(f"makes a {type(model).__name__}, but must make a torch.nn.Module.")
        if bool(getattr(model, "one_shot", False)) == self.tokenizer.masks.causal:
            raise self._refusal("differs in `one_shot` from the model that it makes. Set it once, on the class.")
        for name, parameter in model.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise self._refusal(f"has a lazy parameter, {name}, which cannot be sharded. Give its shape.")
            if not parameter.is_floating_point():
                raise self._refusal(f"has a parameter of {parameter.dtype}. Make it a buffer.")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise self._refusal("has no parameter to train.")
        if self.settings.speed.recompute != "none" and not any(isinstance(each, Block) for each in model.modules()):
            raise self._refusal("has none of arcring's blocks, on which --recompute acts. Use torch.utils.checkpoint.")

    def _without_weights(self, task_rows: int) -> nn.Module:
        """For its shapes. A user's model is built in full, since it may compute tensors that no checkpoint holds."""
        with torch.device("meta") if self._name is None else nullcontext():
            return self.build(task_rows)

    def load(
        self, task_rows: int, weights: Weights, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> nn.Module:
        model = self._without_weights(task_rows)
        tensors = dict(model.named_parameters()) | saved_buffers(model)
        self.require_same_tensors(tensors, {name: weight.shape for name, weight in weights.items()})
        for name, tensor in tensors.items():
            kind = dtype if isinstance(tensor, nn.Parameter) else tensor.dtype
            value = weights[name].detach().reshape(tensor.shape).to(device, kind, copy=True)
            if tensor.is_meta:
                torch.utils.swap_tensors(tensor, nn.Parameter(value))
            else:
                tensor.data = value
        return model.to(device)

    def count_parameters(self, task_rows: int) -> int:
        with suppress(RuntimeError, TypeError), torch.device("meta"):  # A user's constructor may need real values.
            return parameters_in([self.build(task_rows)])
        return parameters_in([self.build(task_rows)])

    def rows_per_task(self) -> dict[str, int]:
        if not self.settings.model.task_embedding:
            return {}
        one, two = (self._without_weights(count).state_dict() for count in (1, 2))
        shapes = {name: each.shape for name, each in one.items() if torch.is_tensor(each)}
        shapes = {name: shape for name, shape in shapes.items() if shape != two[name].shape}
        for name, shape in shapes.items():
            if two[name].shape != (2 * shape[0], *shape[1:]):
                raise UserError(f"{name} depends on task_rows, so its first dimension must be a multiple of task_rows.")
        return {name: shape[0] for name, shape in shapes.items()}

    def fsdp_units(self, model: nn.Module) -> list[list[nn.Module]]:
        size = self.settings.speed.fsdp_unit_size
        if self._name is None:
            return in_units(
                model, (list(model.get_submodule(name).children()) for name in ("encoder", "decoder")), size
            )
        if parameters_in([model]) <= size:
            return []
        blocks = list(dict.fromkeys(getattr(model, "fsdp_units", list)()))
        uses = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
        if any(uses[id(parameter)] > 1 for block in blocks for parameter in block.parameters()):
            raise self._refusal("shares a weight of one of its fsdp_units with another module. Leave that unit out.")
        return [[block] for block in blocks]

    def compile(self, model: nn.Module) -> None:
        """The work between attention calls is compiled once for every number of tokens."""
        parts: list[nn.Module] = [module for module in model.modules() if isinstance(module, Projection)]
        parts += [module.feed_forward for module in model.modules() if isinstance(module, Block)]
        for module in parts:
            module.compile(dynamic=True)
        if not parts:  # The graph breaks at each attention call.
            model.forward = torch.compile(model.forward, dynamic=True)

    def logits(
        self, model: nn.Module, encoder: Tensor, decoder: Tensor, attention: Attention, dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        with autocast_for(model, dtype):
            result = model(encoder, decoder, attention)
        outputs, expected = result if isinstance(result, Sequence) else [result], (len(decoder), self.tokenizer.symbols)
        for each in outputs or [outputs]:
            if not isinstance(each, Tensor) or each.shape != expected:
                found = f"the shape {tuple(each.shape)}" if isinstance(each, Tensor) else f"a {type(each).__name__}"
                raise self._refusal(
                    f"gives {found} as logits, but must give a tensor of the shape {expected}, or a list of such: "
                    "a row for each decoder token, and a column for each of Tokenizer.symbols."
                )
        return [at_least_float32(each) for each in outputs]

    def decoder(self, model: nn.Module, buckets: Buckets) -> Decoder:
        forward, device, masks = partial(self.logits, model), next(model.parameters()).device, self.tokenizer.masks
        if not masks.causal:
            return OneShotDecoder(forward, self.tokenizer, device, buckets)
        threshold = self.settings.inference.search_threshold
        return SearchDecoder(
            forward, partial(grid_answers, self.tokenizer), masks, device, buckets, threshold, [COLOURS]
        )

    def flops(self, lengths: Lengths) -> float:
        """Those of the stock model, whatever the class."""
        model = self.settings.model
        inner = model.heads * model.head_dim
        projection, feed_forward = model.width * inner, 3 * model.width * model.feed_forward_width
        for_encoder = model.encoder_layers * (4 * projection + feed_forward) + model.decoder_layers * 2 * projection
        for_decoder = model.decoder_layers * (6 * projection + feed_forward) + model.width * self.tokenizer.scores
        products = 0.0
        for encoder, decoder in lengths:
            pairs = model.encoder_layers * encoder**2 + model.decoder_layers * decoder * ((decoder + 1) / 2 + encoder)
            products += encoder * for_encoder + decoder * for_decoder + 2 * inner * pairs
        return 6 * products

    def activations(self, model: nn.Module | None = None) -> Activations:
        shape = self.settings.model
        inner, layers = shape.heads * shape.head_dim, shape.encoder_layers + shape.decoder_layers
        attention, feed_forward = 5 * (shape.width + inner), 4 * shape.feed_forward_width
        kept = {"none": attention + feed_forward, "feed-forward": attention, "block": shape.width}
        per_layer = kept[self.settings.speed.recompute] + 2 * (attention + feed_forward) / layers
        return Activations(
            saved=(per_layer * (1 + shape.encoder_layers), per_layer * (1 + 1.3 * shape.decoder_layers)),
            passing=4 * shape.width + 3 * shape.feed_forward_width,
            cached=self.tokenizer.masks.causal
            * (2 * shape.decoder_layers * inner if model is None else self._cached(model)),
        )

    @torch.no_grad()
    def _cached(self, model: nn.Module) -> int:
        """A model that loops has keys and values for each loop."""
        cell, sizes = np.zeros((1, 1), np.uint8), []
        batch = local_batch([Episode((), (), cell, cell)], self.tokenizer, next(model.parameters()).device)
        attention = batch.attention()

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            sizes.append(k[0].numel() + v[0].numel())
            return attention.decoder(q, k, v)

        self.logits(model, batch.encoder, batch.decoder, attention._replace(decoder=attend))
        return sum(sizes)
