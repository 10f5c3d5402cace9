"""Every setting of the model, the episodes and the optimizer reaches the weights."""

import pytest
import torch

from arcring.config.values import GROUP_OF
from tests.runs.jobs import launch, tensors

BASE = "--steps 5 --save-freq 0 --decoder-layers 1 --task-embedding --task-gates --optimizer normuon --ema-decay 0.05"
STEP = f"{BASE} --lr-step-epochs 1"
SWITCHES = "task-modulation no-task-gates view-embedding neighbours reflections objects copy-init sparse-task-updates"
VALUES = """
encoder-layers=2 decoder-layers=2 width=16 heads=1 head-dim=8 feed-forward-width=8 max-side=5 query-in=encoder
context-pairs=1 min-context-pairs=0 symmetries=none recolour-rate=0 small-task-bias=2 null-task-rate=0.5
optimizer=muon lr=0.01 embedding-lr-scale=2 lr-schedule=cosine warmup-steps=2 final-lr-ratio=0.9 lr-step-epochs=2
lr-decay-rate=0.5 beta1=0.5 beta2=0.5 epsilon=0.01 muon-momentum=0.5 weight-decay=0.5 gate-sparsity=0.5 grad-clip=0.01
ema-decay=0.01 optimizer-dtype=bfloat16 dropout=0.1 seed=1 batch-size=5 grad-accum=2 steps-per-epoch=1
upright-share=0.5
"""
CHANGES = [(STEP, change) for change in (SWITCHES + VALUES).split()]
CHANGES += [(f"{BASE} --lr-schedule wsd", "lr-decay-share=0.9"), (f"{STEP} --neighbours", "copy-head")]


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    done = {}

    def weights(flags):
        if flags not in done:
            run = tmp_path_factory.mktemp("run")
            launch(*tiny, *flags.split(), "--out-dir", run)
            done[flags] = tensors(run, "ema.")
        return done[flags]

    return weights


def test_no_such_setting_is_left_out():
    named = {change.partition("=")[0].removeprefix("no-").replace("-", "_") for _, change in CHANGES}
    wanted = {name for name, group in GROUP_OF.items() if group in ("model", "episodes", "optim")}
    pretrained = {"pretrained", "prompt_format", "lora_rank", "lora_alpha"}  # tests/pretrained has these.
    # Without a task embedding the gates of every run here would be refused. test_own_code.py has the others.
    assert wanted - named == {"task_embedding", "model_class", "model_args", "augment", *pretrained}


@pytest.mark.parametrize(("base", "change"), CHANGES, ids=[change for _, change in CHANGES])
def test_a_setting_changes_the_weights(trained, base, change):
    before, after = trained(base), trained(f"{base} --{change}")
    assert before.keys() != after.keys() or not all(torch.equal(before[name], after[name]) for name in before)
