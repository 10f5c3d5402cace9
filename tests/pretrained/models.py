"""Tiny random models, saved as Transformers saves them, and what plain Transformers computes with them."""

import tokenizers
import torch
import transformers

from arcring.config.values import build

SHAPE = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SHAPE |= {
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "eos_token_id": 0,
    "bos_token_id": 0,
    "pad_token_id": None,
}
T5 = {"vocab_size": 40, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
T5 |= {"relative_attention_max_distance": 20, "decoder_start_token_id": 0}
CONFIGS = {
    "llama": SHAPE | {"tie_word_embeddings": True},
    "qwen2": SHAPE | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "gpt2": {"vocab_size": 40, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 100, "eos_token_id": 0},
    "t5": T5,
    "umt5": T5,
}
KNOWN = ["<|endoftext|>", *"9876543210", "\n", *"usertaiz", "<unk>"]


def save_model(folder, kind, dtype=torch.float32, shard="1GB", **changes):
    """Its tokenizer has the digits in another order, and lacks `user`, `assistant` and the marks of a turn."""
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, SHAPE) | changes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        auto_class(config).from_config(config).to(dtype).save_pretrained(folder, max_shard_size=shard)
    vocabulary = {text: number for number, text in enumerate(KNOWN)}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>")).save(str(folder / "tokenizer.json"))
    return folder


def auto_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def settings_of(folder, **values):
    return build({"pretrained": str(folder), "dropout": 0.0, "max_side": 4, "precision": "float32"} | values)


def as_text(grid):
    return "\n".join("".join(map(str, row)) for row in grid)


def prompt_of(episode):
    """NVARC's, written out. It ends where the answer starts."""
    episode = episode.viewed()
    turns = [
        f"<|im_start|>user\n{as_text(given)}<|im_end|><|im_start|>assistant\n"
        + ("" if output is None else f"{as_text(output)}<|im_end|>")
        for given, output in (*episode.context, (episode.query, None))
    ]
    return "".join(turns)


def token_log_probabilities(model, prompt, answer):
    """Those of all tokens that have a loss, and how many of them are the answer's. Both arguments are lists of ids."""
    if model.config.is_encoder_decoder:
        logits = model(input_ids=torch.tensor([prompt]), labels=torch.tensor([answer])).logits[0]
        return logits.log_softmax(1).gather(1, torch.tensor(answer)[:, None])[:, 0]
    ids = torch.tensor(prompt + answer)
    scores = model(input_ids=ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    in_output, targets = False, []
    for place, token in enumerate(ids.tolist()[:-1]):
        in_output = token != 15 and (in_output or ids[place - 1 : place + 1].tolist() == [12, 10])
        targets.append(in_output)
    return scores[torch.tensor(targets)]
