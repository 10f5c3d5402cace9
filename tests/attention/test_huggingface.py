"""Models of Transformers on the ring against their own SDPA, which gets one document at a time."""

import contextlib
import io
import re
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch._dynamo.testing import CompileCounter
from transformers.masking_utils import create_causal_mask

from arcring.attention import Layout
from arcring.attention.huggingface import shard_inputs
from tests.ranks import run_ranks

SMALL = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
SMALL |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.2}
SMALL |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
MIXED = [150, 1, 0, 37, 2, 9]
ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
LATENT = {"num_key_value_heads": 6, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 20}
SWITCH_AT_20 = {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 20}, "max_position_embeddings": 80}
SHARED_KEYS = {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
SHARED_KEYS |= {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 4, "global_head_dim": 16}
SHARED_KEYS |= {"initializer_range": 0.02}  # Its scores are not scaled down, so larger weights amplify rounding.
CASES = {  # Model, settings, document lengths and layout.
    "llama": ("llama", {}, MIXED, "zigzag"),
    "contiguous": ("llama", {}, MIXED, "contiguous"),
    "balanced": ("llama", {}, MIXED, "balanced"),
    "idle ranks": ("llama", {}, [4], "balanced"),
    "checkpointing": ("llama", {}, MIXED, "zigzag"),
    "reentrant checkpointing": ("mistral", {"sliding_window": 20}, MIXED, "zigzag"),
    "autocast": ("llama", {}, MIXED, "zigzag"),
    "window": ("mistral", {"sliding_window": 7}, MIXED, "zigzag"),
    "own scale, some windows": ("gemma3_text", ALTERNATING | {"query_pre_attn_scalar": 3}, MIXED, "zigzag"),
    "narrow values": ("deepseek_v3", LATENT | {"v_head_dim": 6}, MIXED, "zigzag"),
    "shared keys": ("gemma4_text", SHARED_KEYS, MIXED, "zigzag"),
    "longrope, all long": ("llama", SWITCH_AT_20, [21, 0, 40], "balanced"),
    "longrope, all short": ("llama", SWITCH_AT_20, [20, 3], "zigzag"),
    "dynamic": ("llama", DYNAMIC, [30, 30], "contiguous"),
    # Only one rank holds a position beyond the 149 at which the frequencies change.
    "longrope": (
        "llama",
        {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 149}, "max_position_embeddings": 596},
        MIXED[:1],
        "contiguous",
    ),
}


def build(kind="llama", attention="arcring", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def batch(lengths):
    tokens = torch.randint(50, (sum(lengths),), generator=torch.Generator().manual_seed(1))
    return tokens, tokens.masked_fill(torch.arange(len(tokens)) % 5 == 3, -100)


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


def with_sdpa(name):
    kind, settings, lengths, _ = CASES[name]
    model, (tokens, labels) = build(kind, "sdpa", **settings), batch(lengths)
    logits = [model(document[None]).logits[0] for document in tokens.split(lengths) if len(document)]
    targets = torch.cat([document[1:] for document in labels.split(lengths)])
    loss = F.cross_entropy(torch.cat([each[:-1] for each in logits]), targets)
    loss.backward()
    return {"loss": loss.detach(), "logits": torch.cat(logits).detach(), **gradients(model)}


def with_ring(name, group=None):
    kind, settings, lengths, layout = CASES[name]
    model, (tokens, labels) = build(kind, **settings), batch(lengths)
    layout = Layout(lengths, dist.get_world_size(group), layout)
    if "checkpointing" in name:
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in name})
    with torch.autocast("cpu", torch.bfloat16, enabled=name == "autocast"):
        output = model(**shard_inputs(model, tokens, layout, labels, group))
    if "checkpointing" in name:  # Backward must repeat the layers with their own layout, not with the latest.
        model(**shard_inputs(model, tokens[:9], Layout([9], layout.ring_size), group=group))
    output.loss.backward()
    sums = {"loss": output.loss.detach(), **gradients(model)}
    for tensor in sums.values():
        dist.all_reduce(tensor, group=group)
    return sums | {"logits": layout.gather(output.logits[0].detach().float(), group)}


def run_example():
    (example,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/transformers.md").read_text(), re.S
    )
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(example, {})
    return [float(loss) for loss in re.findall(r"loss (\S+)", printed.getvalue())]


def check_different_batches():
    model, tokens, odd = build(), torch.arange(24), dist.get_rank() == 2
    for arguments, named in [
        ((tokens.flip(0) if odd else tokens, Layout([24], 3)), "tokens or labels"),
        ((tokens, Layout([24], 3), tokens.masked_fill(tokens == odd, -100)), "tokens or labels"),
        ((tokens[odd:], Layout([24 - odd], 3)), "layouts"),
    ]:
        with pytest.raises(ValueError, match=f"different {named}: rank 2 .* same whole batch.*DistributedSampler"):
            shard_inputs(model, *arguments)


def dropout_masks():
    """Those of two calls, and what the rank draws next. The ranks share a seed, and hold unequal numbers of tokens."""
    model, masks = build("gpt2", attn_pdrop=0.0, resid_pdrop=0.5), []
    model.transformer.h[0].mlp.dropout.register_forward_hook(lambda module, x, y: masks.append(y[0, :30] == 0))
    inputs = shard_inputs(model, batch([91])[0], Layout([91], 3), batch([91])[1])
    grads = []
    for checkpointing in False, True:
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(0)
        grads.append(torch.autograd.grad(model(**inputs).loss, model.lm_head.weight))
    torch.testing.assert_close(*grads)
    model(**inputs)
    drawn, model = torch.rand(4).tolist(), build()
    state = torch.get_rng_state()
    model(**shard_inputs(model, batch([91])[0], Layout([91], 3)))
    assert torch.equal(torch.get_rng_state(), state)  # A model without dropout leaves the generator alone.
    return masks[0], masks[-1], drawn


def run_cases():
    """A world of 3, whose last two ranks also form a ring of 2."""
    pair = dist.new_group([1, 2])
    results = {(name, 3): with_ring(name) for name in CASES}
    if dist.get_rank():
        results |= {(name, 2): with_ring(name, pair) for name in CASES}
    check_different_batches()
    return results | {"dropout": dropout_masks()}, run_example()


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(run_cases, 3)


def differences(ours, theirs):
    """Each tensor's largest difference, over its largest value."""
    assert ours.keys() == theirs.keys()
    return {name: ((ours[name] - each).abs().max() / each.abs().max()).item() for name, each in theirs.items()}


@pytest.mark.parametrize("name", CASES)
def test_loss_logits_and_gradients_equal_sdpas_on_2_and_3_ranks(name, ranks):
    expected = with_sdpa(name)
    for ring_size in (2, 3):
        for results, _ in ranks[-ring_size:]:
            found = differences(results[name, ring_size], expected)
            assert all(each < (0.1 if name == "autocast" else 1e-5) for each in found.values()), (ring_size, found)


def test_the_example_in_the_manual_learns_the_same_on_1_and_3_ranks(ranks):
    alone = run_example()
    assert len(alone) == 3 and alone[2] < alone[0] - 0.2
    assert [losses for _, losses in ranks] == [pytest.approx(alone, abs=2e-4)] * 3


def test_ranks_with_one_seed_get_independent_dropout_masks_and_go_on_to_draw_the_same(ranks):
    found = [results["dropout"] for results, _ in ranks]
    for one, other in combinations([mask for *masks, _ in found for mask in masks], 2):
        assert 0.4 < (one == other).float().mean() < 0.6
    assert found[0][2] == found[1][2] == found[2][2]


def call(model, **changes):
    tokens, labels = batch([5, 3])
    return model(**shard_inputs(model, tokens, Layout([5, 3], 1), labels) | changes)


def test_a_wrapped_model_and_a_mask_with_no_padding_are_accepted():
    model = build(attention_dropout=0.5).eval()
    inputs = shard_inputs(torch.nn.Sequential(model), torch.arange(8), Layout([5, 3], 1))
    assert torch.equal(model(**inputs, attention_mask=torch.ones(1, 8)).logits, model(**inputs).logits)


def test_a_second_model_takes_the_inputs_only_if_it_is_on_the_ring_too():
    student = build()
    inputs = shard_inputs(student, torch.arange(8), Layout([5, 3], 1))
    assert torch.equal(build()(**inputs).logits, student(**inputs).logits)
    for teacher, named in [
        (build(attention="sdpa"), "is 'sdpa'.*attn_implementation='arcring'"),
        (build(attention="eager"), "is 'eager'"),
        (peft.get_peft_model(build(attention="sdpa"), peft.LoraConfig()), "is 'sdpa'"),
        (build("lfm2", layer_types=["conv", "full_attention"]), "conv layers"),
        (build(**DYNAMIC), "made for another model"),
    ]:
        with pytest.raises(ValueError, match=named):
            teacher(**inputs)


def test_a_compiled_model_has_one_graph_for_all_lengths():
    model, counter = build(num_hidden_layers=1), CompileCounter()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    counts = set()
    for lengths in [7, 4], [13], [9, 9, 1]:
        inputs = shard_inputs(compiled, batch(lengths)[0], Layout(lengths, 1))
        torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits)
        counts.add(counter.frame_count)
    assert len(counts) == 1


def test_lora_equals_its_own_sdpa():
    settings = {"task_type": "CAUSAL_LM", "init_lora_weights": False}
    ours, theirs = (
        peft.get_peft_model(build(attention=each), peft.LoraConfig(**settings)) for each in ("arcring", "sdpa")
    )
    tokens, labels = batch([12])
    loss = ours(**shard_inputs(ours, tokens, Layout([12], 1), labels)).loss
    torch.testing.assert_close(loss, theirs(tokens[None], labels=labels[None]).loss)


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        (peft.LoraConfig, {"alora_invocation_tokens": [3, 4]}, "activated LoRA"),
        (peft.PromptTuningConfig, {"num_virtual_tokens": 2}, "PromptTuningConfig, which adds virtual tokens"),
        (peft.PrefixTuningConfig, {"num_virtual_tokens": 2}, "PrefixTuningConfig"),
    ],
)
def test_an_adapter_that_searches_or_adds_tokens_is_refused(kind, settings, named):
    with pytest.raises(ValueError, match=named):
        call(peft.get_peft_model(build(), kind(task_type="CAUSAL_LM", **settings)))


def test_a_wrapper_that_adds_tokens_or_drops_positions_is_named():
    class Prefixed(torch.nn.Sequential):
        def forward(self, input_ids, position_ids, **inputs):
            embedded = self[0].get_input_embeddings()(F.pad(input_ids, (2, 0)))
            return self[0](inputs_embeds=embedded, position_ids=F.pad(position_ids, (2, 0)), **inputs)

    class Careless(torch.nn.Sequential):
        def forward(self, position_ids, **inputs):
            return self[0](**inputs)

    for wrapper in Prefixed, Careless:
        with pytest.raises(ValueError, match=f"support {wrapper.__name__}, which adds or removes tokens"):
            call(wrapper(build()))


@pytest.mark.parametrize(("settings", "lengths"), [(SWITCH_AT_20, [21, 20]), (DYNAMIC, [21, 3]), (DYNAMIC, [30, 40])])
def test_documents_that_need_different_rotary_frequencies_are_refused(settings, lengths):
    with pytest.raises(ValueError, match=r"different frequencies.* over 20 tokens"):
        shard_inputs(build(**settings), batch(lengths)[0], Layout(lengths, 1))


EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("llama", {"attention": "sdpa"}, "attn_implementation='arcring'"),
        ("llama", {"attention_dropout": 0.1}, "attention dropout"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("gemma2", {}, "soft-capped"),
        ("gpt_oss", EXPERTS, "sinks"),
        ("mixtral", EXPERTS | {"output_router_logits": True}, "balancing loss"),
        ("llama4_text", EXPERTS | {"intermediate_size_mlp": 8}, "chunked_attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, "counts positions"),
        ("bloom", {"attention": "eager"}, "BloomForCausalLM"),
    ],
)
def test_a_model_that_the_ring_cannot_honour_is_refused(kind, settings, named):
    model = build(kind, **settings)
    with pytest.raises(ValueError, match=named):
        call(model)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attention_mask": torch.arange(8)[None] > 0}, "padding mask"),
        ({"attention_mask": torch.ones(1, 1, 8, 8, dtype=torch.bool)}, "a mask other than"),
        ({"use_cache": True}, "key-value cache"),
        ({"output_attentions": True}, "output_attentions"),
        ({"output_router_logits": True}, "balancing loss"),
        ({"is_causal": False}, "bidirectional"),
        ({"cu_seq_lens_q": torch.tensor([0, 8])}, "cu_seq_lens_q"),
        ({"input_ids": torch.zeros(2, 8, dtype=torch.long)}, "batch of 2 rows"),
        ({"ring_layout": None}, "shard_inputs"),
    ],
)
def test_a_call_that_the_ring_cannot_honour_is_refused(changes, named):
    with pytest.raises(ValueError, match=named):
        call(build(), **changes)


def test_masks_that_a_model_changes_or_reads_are_refused():
    arguments = build().config, torch.zeros(1, 4, 24), None, None
    with pytest.raises(ValueError, match="bidirectional parts"):
        create_causal_mask(*arguments, block_sequence_ids=torch.tensor([[0, 0, -1, -1]]))
    with pytest.raises(ValueError, match="model's own"):
        create_causal_mask(*arguments, and_mask_function=lambda batch, head, query, key: key != 1)
    with pytest.raises(AttributeError, match="reads the dtype of its mask"):
        call(build("doge"))


def test_generation_is_refused_until_the_model_is_back_on_sdpa():
    model, prompt = build(), torch.arange(4)[None]
    with pytest.raises(ValueError, match="set_attn_implementation"):
        model.generate(prompt, max_new_tokens=2)
    model.set_attn_implementation("sdpa")
    assert model.generate(prompt, max_new_tokens=2).shape == (1, 6)
    cache = model(prompt, use_cache=True).cache
    model.set_attn_implementation("arcring")
    with pytest.raises(ValueError, match="key-value cache"):
        call(model, cache=cache)


def test_a_batch_that_does_not_fit_its_layout_is_refused():
    model, tokens = build(), torch.arange(8)
    for arguments, named in [
        ((tokens.view(2, 4), Layout([4, 4], 1)), "from_padding_mask"),
        ((tokens, Layout([8], 1), tokens[1:]), r"labels must be a tensor of the shape \(8,\)"),
        ((tokens, [4, 4]), "must be a Layout"),
        ((tokens[:0], Layout([], 1)), "no tokens"),
        ((tokens, Layout([8], 2)), "process group of 2"),
    ]:
        with pytest.raises(ValueError, match=named):
            shard_inputs(model, *arguments)


def test_only_this_module_needs_transformers_and_it_names_the_extra():
    code = "import sys; sys.modules['transformers'] = None; import arcring.attention; print('ring');"
    code += "import arcring.attention.huggingface"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stdout == "ring\n" and "arcring[transformers]" in done.stderr
