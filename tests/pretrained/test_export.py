"""Exports in plain Transformers and PEFT, against the model that arcring runs."""

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from arcring.data.batches import local_batch
from arcring.data.episodes import Episode
from arcring.models.family import family_of
from arcring.models.pretrained.export import save_model as export
from tests.pretrained.models import as_text, auto_class, prompt_of, save_model, settings_of

EPISODE = Episode((), (), *(np.array(each, np.uint8) for each in ([[1, 2], [3, 4]], [[0, 9], [8, 7]])))


def trained_weights(family):
    generator, model = torch.Generator().manual_seed(0), family.build(1)
    return {
        name: each.detach() + 0.1 * torch.randn(each.shape, generator=generator)
        for name, each in model.named_parameters()
        if each.requires_grad
    }


def plain_logits(model, tokenizer, generation):
    prompt, answer = (
        tokenizer(text, add_special_tokens=False, return_tensors="pt")
        for text in (prompt_of(EPISODE), as_text(EPISODE.answer))
    )
    assert generation.eos_token_id == tokenizer.convert_tokens_to_ids("<|im_end|>") == 15
    if model.config.is_encoder_decoder:
        start = torch.tensor([[generation.decoder_start_token_id]])
        return model(**prompt, decoder_input_ids=torch.cat([start, answer.input_ids], 1)).logits[0]
    return model(torch.cat([prompt.input_ids, answer.input_ids], 1)).logits[0]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2", "t5"])
@torch.no_grad()
def test_whole_merged_and_adapter_exports_give_the_trained_models_logits(tmp_path, kind, tied):
    base = save_model(tmp_path / "base", kind, torch.bfloat16 if tied else torch.float32, tie_word_embeddings=tied)
    if kind == "t5" and not tied:  # As in Flan-T5, whose file alone unties them.
        stored = {name: each.clone() for name, each in load_file(base / "model.safetensors").items()}
        save_file(stored | {"lm_head.weight": stored["shared.weight"].flip(1)}, base / "model.safetensors")
    auto, before = auto_class(transformers.AutoConfig.from_pretrained(base)), (base / "model.safetensors").read_bytes()
    for rank, adapter in (0, False), (2, False), (2, True):
        settings, out = settings_of(base, lora_rank=rank), tmp_path / f"{rank}-{adapter}"
        weights = trained_weights(family := family_of(settings))
        batch = local_batch([EPISODE], family.tokenizer, torch.device("cpu"))
        [ours] = family.logits(family.load(1, weights).eval(), batch.encoder, batch.decoder, batch.attention())
        export(settings, weights, out, torch.float32, adapter)
        model = auto.from_pretrained(base if adapter else out, dtype=torch.float32)
        if adapter:
            model.resize_token_embeddings(16)
            model = peft.PeftModel.from_pretrained(model, out)
        assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == tied
        plain = (each.from_pretrained(out) for each in (transformers.AutoTokenizer, transformers.GenerationConfig))
        torch.testing.assert_close(plain_logits(model, *plain), ours, atol=1e-4, rtol=1e-4)
    assert (base / "model.safetensors").read_bytes() == before


def test_a_bfloat16_export_rounds_the_merged_weights_once(tmp_path):
    settings = settings_of(save_model(tmp_path / "base", "llama", torch.bfloat16), lora_rank=2)
    weights, exports = trained_weights(family_of(settings)), []
    for dtype in torch.float32, torch.bfloat16:
        export(settings, weights, tmp_path / str(dtype), dtype, adapter=False)
        exports.append(load_file(tmp_path / str(dtype) / "model.safetensors"))
    torch.testing.assert_close(exports[1], {name: each.bfloat16() for name, each in exports[0].items()}, atol=0, rtol=0)


def test_a_model_that_is_cut_as_nvarcs_keeps_its_rows(tmp_path):
    base = save_model(tmp_path / "base", "qwen3", vocab_size=16, tie_word_embeddings=False)
    texts = [*"0123456789", "Ċ", "user", "assistant", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: texts.index(text) for text in texts}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)  # It writes a newline as Ċ.
    tokenizer.save(str(base / "tokenizer.json"))
    export(settings_of(base), {}, tmp_path / "out", torch.float32, adapter=False)
    weights = [load_file(folder / "model.safetensors") for folder in (base, tmp_path / "out")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
