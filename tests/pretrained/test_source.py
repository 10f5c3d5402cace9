"""Downloading a model, and refusing one that cannot be used."""

import importlib
import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from arcring import UserError
from arcring.data.batches import Attention
from arcring.inference.loading import read_checkpoint
from arcring.models import pretrained
from arcring.models.family import family_of
from arcring.models.pretrained.source import Source
from arcring.runtime.world import World
from tests.pretrained.hub import serving, use
from tests.pretrained.models import save_model, settings_of


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(save_model(tmp_path / "model", "llama", shard="20KB")) as server:
        use(server.url, tmp_path / "cache", monkeypatch.setattr)
        yield server


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("org/gated", "is gated. Accept its terms"),
        ("org/unknown", "no such model"),
        ("a/mistyped/folder", "no such folder"),
        ("org/down", "403.*Check the name, the network"),
        ("org/garbled", "cannot be downloaded"),
    ],
)
def test_a_failed_download_names_its_cause(hub, name, words):
    with pytest.raises(UserError, match=f"(?s){words}"):
        Source(name)


def test_only_what_is_used_is_downloaded_and_a_copy_of_that_needs_no_network(hub):
    index, shard = hub.folder / "model.safetensors.index.json", next(hub.folder.glob("model-*"))
    index.write_text(index.read_text().replace(shard.name, shard.rename(hub.folder / "odd.safetensors").name))
    for name in "pytorch_model.bin", "model-fp16.safetensors", "vocab.json":
        (hub.folder / name).write_text("{}")
    first = Source("org/model")
    assert first.fingerprint() == Source(str(hub.folder)).fingerprint()
    assert not {"pytorch_model.bin", "model-fp16.safetensors"} & set(hub.sent)
    (first.folder / "vocab.json").unlink()  # Transformers' own download leaves it out.
    hub.shutdown()
    hub.server_close()
    assert Source("org/model").folder == first.folder
    with pytest.raises(UserError, match=r"refused.*Check the name, the network"):
        Source("org/other")


def test_a_quantised_model_is_refused_before_its_weights_come(hub):
    change_config(hub.folder, quantization_config={"bits": 4})
    with pytest.raises(UserError, match="quantised"):
        Source("org/model")
    assert hub.sent and not any(name.endswith(".safetensors") for name in hub.sent)


def test_a_folder_can_name_neither_code_nor_a_pickle_to_load(tmp_path):
    save_model(tmp_path, "llama")
    (tmp_path / "custom_generate").mkdir()
    for name in "own.py", "custom_generate/generate.py":
        (tmp_path / name).write_text("raise SystemExit")
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    change_config(tmp_path, auto_map=code, attn_implementation="flash_attention_2")
    family = family_of(settings_of(tmp_path))
    assert family.base_fingerprint() and type(family.plain_model()) is transformers.LlamaForCausalLM
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "adapter_model.bin")
    change_config(tmp_path, transformers_weights="adapter_model.bin")
    with pytest.raises(UserError, match="Only safetensors"):
        Source(str(tmp_path))


@pytest.mark.parametrize(("kind", "changes"), [("bert", {}), ("llama", {"is_causal": False})])
def test_a_model_that_reads_ahead_is_refused(tmp_path, kind, changes):
    family = family_of(settings_of(save_model(tmp_path, kind, **changes)))
    with pytest.raises(UserError, match=r"causal.*Choose another model"):
        streams = torch.zeros(0, 2), torch.zeros(1, 2)
        family.logits(family.build(1), *streams, Attention(None, None, None))


def test_attention_sinks_are_refused_before_the_model_is_built(tmp_path):
    save_model(tmp_path, "gpt_oss", num_local_experts=2, num_experts_per_tok=1, head_dim=8)
    with pytest.raises(UserError, match="attention sinks"):
        family_of(settings_of(tmp_path)).base_fingerprint()


def test_a_solve_knows_its_model_by_the_content(tmp_path):
    identities = set()
    for dtype in torch.float32, torch.bfloat16:
        name = str(save_model(tmp_path, "llama", dtype))
        identities.add(read_checkpoint(name, World(torch.device("cpu")), lambda saved, _: saved.settings)[0].identity)
    assert len(identities) == 2


@pytest.mark.parametrize("lacking", ["transformers", "peft", "the version"])
def test_a_missing_extra_is_named(monkeypatch, lacking):
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"pip install '.\[transformers\]'"):
        patch.setitem(sys.modules, lacking, None)
        if lacking == "the version":
            patch.setattr(importlib.metadata, "version", lambda _: "4.57.1")
        importlib.reload(pretrained)
    importlib.reload(pretrained)
