"""A fine-tuned model as a folder that plain Transformers, or PEFT, loads."""

import re
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from arcring.config.prompt import PAD
from arcring.config.settings import Settings
from arcring.errors import UserError
from arcring.models.family import Weights, saved_buffers
from arcring.models.pretrained.family import PretrainedFamily, quiet


def save_model(settings: Settings, weights: Weights, folder: Path, dtype: torch.dtype, adapter: bool) -> None:
    """An adapter is merged in float32, whatever the `dtype`."""
    family = PretrainedFamily(settings)
    if adapter and not settings.model.lora_rank:
        raise UserError("--adapter needs a run that was trained with --lora-rank. Leave it out.")
    model: Any = family.plain_model()
    frozen = family.base_weights(model)
    tensors = {name: each for name, each in model.named_parameters() if name not in frozen} | saved_buffers(model)
    if weights:
        family.require_same_tensors(tensors, {name: weight.shape for name, weight in weights.items()})
    for name, weight in weights.items():
        tensors[name].data = weight
    ids = {key: value for key, value in model.config.to_dict().items() if key.endswith("_token_id")}
    with quiet():
        model.generation_config = transformers.GenerationConfig(**ids)
        if adapter:
            _save_adapter(family, model, folder, dtype)
        else:
            _merged(model, dtype).to(dtype).save_pretrained(folder)
        _tokenizer(family).save_pretrained(folder)


def _merged(model: Any, dtype: torch.dtype) -> Any:
    """Only one layer at a time is in float32."""
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "lora_A"):
            layer.float().merge()
            model.set_submodule(name, layer.get_base_layer().to(dtype))
    vars(model).pop("peft_config", None)
    return model


def _save_adapter(family: PretrainedFamily, model: Any, folder: Path, dtype: torch.dtype) -> None:
    """It holds the cut embedding and output layer too, and the ids with which generation starts and ends."""
    import peft
    from safetensors.torch import save_file

    config, trained = model.peft_config["default"], {each for each in model.parameters() if each.requires_grad}
    config.base_model_name_or_path, config.inference_mode = family.source.name, True
    config.task_type = peft.TaskType.SEQ_2_SEQ_LM if model.config.is_encoder_decoder else peft.TaskType.CAUSAL_LM
    if (head := model.get_output_embeddings()).weight is not model.get_input_embeddings().weight:
        # PEFT then makes its own copy, since `resize_token_embeddings` ties a T5's output layer to its embedding.
        config.modules_to_save = [name for name, module in model.named_modules() if module is head]
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    tensors = {
        f"base_model.model.{name.replace('.default.', '.')}": weight.detach().to(dtype, copy=True)
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight in trained
    }
    save_file(tensors, folder / peft.utils.SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})


def _tokenizer(family: PretrainedFamily) -> Any:
    """Every token is an added one, since `AutoTokenizer` may rebuild the rest as the model's usual tokenizer."""
    vocabulary = family.tokenizer.vocabulary
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({text: number for number, text in enumerate(vocabulary)}, []))
    plain.decoder = tokenizers.decoders.Fuse()
    plain.add_tokens(
        [
            tokenizers.AddedToken(text, normalized=False, special=bool(re.match(r"<\|.*\|>$", text)))
            for text in vocabulary
        ]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token=PAD, eos_token=family.prompt.after_output, clean_up_tokenization_spaces=False
    )
