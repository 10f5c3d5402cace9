"""A pretrained model through a run's whole life."""

import json
import shutil
from functools import partial

import peft
import pytest
import torch
import transformers

from arcring import Solver, UserError
from arcring.checkpoint import open_checkpoint
from arcring.cli import main
from arcring.data.episodes import Episode
from arcring.models.family import family_of
from arcring.models.pretrained.prompt import TextAnswer
from arcring.tasks.sources import load_source
from arcring.telemetry.records import read_records
from tests.inference.test_command import solve
from tests.pretrained.hub import on_nodes, serving
from tests.pretrained.models import as_text, auto_class, prompt_of, save_model, settings_of
from tests.ranks import run_ranks
from tests.runs.conftest import run, tiny  # noqa: F401
from tests.runs.jobs import launch, lines, read_json, refused, signal_in, wrap

RECIPE = "--steps 4 --grad-accum 2 --test-epochs end --eval-freq end --views 2 --rescore-views 2 --save-freq 0"
KINDS = {"gpt2": ["--lora-rank", 2, "--ema-decay", 0.5], "t5": ["--optimizer", "muon"]}


@pytest.fixture(scope="module", params=KINDS)
def trained(request, tiny, tmp_path_factory):  # noqa: F811
    """The pretrained model's folder, the flags, and a run that was stopped on two ranks and finished on three."""
    folder = tmp_path_factory.mktemp(request.param)
    base = save_model(folder / "base", request.param)
    flags = [*tiny, *RECIPE.split(), "--pretrained", base, *KINDS[request.param]]
    launch(*flags, "--out-dir", folder / "run", ranks=2, hooks=[signal_in(4)])
    launch("--out-dir", folder / "run", "--device", "cpu", ranks=3)
    return base, flags, folder / "run"


def tasks_of(flags):
    return flags[flags.index("--eval-data") + 1]


def test_it_resumes_at_another_size_with_the_same_losses_and_says_what_it_cannot_know(trained, tmp_path):
    base, flags, resumed = trained
    job = launch(*flags, "--out-dir", tmp_path)
    for kind in ("train", "validation"):
        losses = [[line["loss"] for line in lines(each, kind)] for each in (tmp_path, resumed)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    protocol = read_json(resumed / "results/eval/scores.json")["protocol"]
    assert (protocol["pretrained"], protocol["pretraining_data"]) == (str(base), "unknown")
    assert "what a pretrained model saw before" in job.err
    dropped = sum(line.get("dropped_pairs", 0) for line in read_records(resumed / "metrics.jsonl"))
    assert bool(dropped) == ("--lora-rank" in flags) == ("drop demonstrations" in job.err)  # gpt2 has 100 positions.


def test_its_export_answers_as_the_run_did_also_in_plain_transformers(trained, tmp_path):
    _, flags, finished = trained
    main(["export", str(finished), str(export := tmp_path / "export")])
    expected, tasks = read_json(finished / "results/eval/submission.json"), tasks_of(flags)
    main(["solve", "--pretrained", str(export), "--tasks", tasks, "--submission", str(tmp_path / "out.json")])
    assert read_json(tmp_path / "out.json") == Solver(finished, device="cpu").solve(tasks) == expected

    greedy = Solver(export, device="cpu").solve(tasks, views=1, rescore_views=0, context_pairs=0)
    model = auto_class(transformers.AutoConfig.from_pretrained(export)).from_pretrained(export)
    tokenizer, ours = transformers.AutoTokenizer.from_pretrained(export), family_of(settings_of(export)).tokenizer
    for task in load_source(tasks):
        episode = Episode((), (), task.tests[0].input, None)
        prompt = tokenizer(prompt_of(episode), add_special_tokens=False, return_tensors="pt").input_ids
        rules, start = TextAnswer(ours, episode), 1 if model.config.is_encoder_decoder else prompt.shape[1]
        written = model.generate(
            prompt,
            max_new_tokens=20,
            prefix_allowed_tokens_fn=lambda _, ids, rules=rules, start=start: list(rules.allowed(ids[start:].tolist())),
        )
        assert tokenizer.decode(written[0, start:], skip_special_tokens=True) == as_text(
            greedy[task.id][0]["attempt_1"]
        )
    assert open_checkpoint(export).trained_on == open_checkpoint(finished).trained_on != b""


@pytest.mark.parametrize("trained", ["t5"], indirect=True)
def test_a_solve_with_every_step_resumes_on_two_ranks_with_the_answers_of_one(trained, tmp_path):
    main(["export", str(trained[2]), model := str(tmp_path / "model")])
    argv = [f"--pretrained={model}", f"--tasks={tasks_of(trained[1])}", "--threads=1", "--device=cpu"]
    argv += ["--time-limit=600", "--adapt-steps=2", "--views=3", "--search-threshold=0.002", "--rescore-views=2"]

    def into(name):
        return [*argv, f"--submission={tmp_path / name}.json", f"--candidates={tmp_path / name}.jsonl"]

    assert run_ranks(solve, 1, into("broken"), 2) == [None] and (tmp_path / "broken.json.progress").exists()
    assert run_ranks(solve, 2, into("broken")) + run_ranks(solve, 1, into("whole")) == [None] * 3
    assert (tmp_path / "broken.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()


def test_adaptation_changes_no_later_answer(trained):
    solver, tasks = Solver(trained[2], device="cpu"), tasks_of(trained[1])
    before = solver.solve(tasks)
    assert solver.solve(tasks, adapt_steps=3, adapt_lr=0.1, adapt_batch_size=2) != before == solver.solve(tasks)


@pytest.mark.parametrize("trained", ["t5"], indirect=True)
def test_a_node_downloads_once_with_progress_and_the_others_wait_beyond_the_timeout(trained, tmp_path):
    base, _, finished = trained
    flags = ["--eval-only", "--out-dir", finished, "--results-dir", tmp_path, "--device", "cpu", "--timeout", 8]
    with serving(base, seconds=10) as slow, serving(base) as fast:
        nodes = [(slow.url, tmp_path / "slow")] * 2 + [(fast.url, tmp_path / "fast")]
        job = launch(*flags, "--pretrained", "org/model", ranks=3, hooks=[partial(on_nodes, nodes)])
    assert sorted(slow.sent) == sorted(fast.sent) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert "downloading org/model: 0.0 of 0.2 MB" in job.out
    assert read_json(tmp_path / "eval/submission.json") == read_json(finished / "results/eval/submission.json")


def forbid_whole_weights(_rank):
    wrap("arcring.checkpoint.reading:Sharded._read", lambda *_: pytest.fail("a rank read whole tensors"))


@pytest.mark.parametrize("trained", ["gpt2"], indirect=True)
def test_a_lora_run_stores_only_its_adapter_and_belongs_to_its_base_wherever_that_lies(trained, tmp_path):
    base, flags, finished = trained
    stored = {name for name in open_checkpoint(finished).shapes if name.startswith("model.") and "lora_" not in name}
    assert stored == {"model.transformer.wte.weight"}
    moved, other = (
        shutil.copytree(base, tmp_path / "moved"),
        save_model(tmp_path / "other", "gpt2", n_layer=2, vocab_size=41),
    )
    copy = shutil.copytree(finished, tmp_path / "run", symlinks=True)
    assert "is another model" in refused("--out-dir", copy, "--steps", 5, "--pretrained", other)
    with pytest.raises(UserError, match="is another model"):
        Solver(copy, pretrained=other)
    launch("--out-dir", copy, "--steps", 5, "--pretrained", moved, "--precision", "bfloat16", "--device", "cpu")
    child = ["--init-from", finished, "--out-dir", tmp_path / "child", "--steps", 1, "--lr", 0]
    launch(*flags, *child, hooks=[forbid_whole_weights])
    assert lines(tmp_path / "child", "validation")[0]["loss"] == pytest.approx(
        lines(finished, "validation")[-1]["loss"]
    )

    for name, options in (("merged", []), ("adapter", ["--adapter"])):
        main(["export", str(finished), str(tmp_path / name), *options])
    merged, cut = map(transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / "merged", base))
    cut.resize_token_embeddings(16)
    ids = torch.arange(16)[None]
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(cut, tmp_path / "adapter")(ids).logits, merged(ids).logits
    )


@pytest.mark.parametrize("trained", ["gpt2"], indirect=True)
def test_the_dry_run_and_parity_know_it(trained, tmp_path):
    _, flags, finished = trained
    foretold = json.loads(launch(*flags, "--out-dir", tmp_path, "--dry-run", "--json").out)
    assert foretold["fits"] and foretold["parameters"] == read_json(finished / "config.json")["parameters"]
    main(["parity", *map(str, flags[: flags.index("--steps")] + flags[flags.index("--pretrained") :])])


def test_bfloat16_keeps_the_gradient_of_the_few_embedding_rows(tmp_path):
    model = save_model(tmp_path / "base", "llama", initializer_range=0.02, tie_word_embeddings=False)
    flags = "--config tiny --train-data arc1:train@max_side=10 --eval-data --max-side 10 --precision bfloat16 --steps 1"
    main(["parity", *flags.split(), "--device", "cpu", "--pretrained", str(model)])


def test_parity_holds_for_t5_with_relu_on_long_episodes(tmp_path):
    flags = "--config tiny --train-data arc1:train@max_side=10 --eval-data --max-side 10 --precision float32 --steps 2"
    flags += " --batch-size 4"
    model = save_model(tmp_path / "base", "t5", d_model=128, d_kv=32, d_ff=256, relative_attention_max_distance=128)
    main(["parity", *flags.split(), "--device", "cpu", "--pretrained", str(model)])


def test_mistakes_are_refused_before_the_first_step(tiny, run, tmp_path):  # noqa: F811
    flags = [*tiny, "--out-dir", run, "--pretrained", save_model(tmp_path / "base", "gpt2", n_positions=30)]
    assert "--width shapes the grid model" in refused(*flags, "--width", 8)
    assert "Set --max-side below 4" in refused(*flags)
    assert "--lora-rank needs --pretrained" in refused(*tiny, "--out-dir", run, "--lora-rank", 2)
    assert not run.exists()


def test_a_real_model_loads_by_name():
    try:
        family = family_of(settings_of("HuggingFaceTB/SmolLM2-135M", lora_rank=1))
    except UserError as error:
        pytest.skip(str(error))
    whole = transformers.AutoModelForCausalLM.from_pretrained(family.base_folder).get_input_embeddings().weight
    known = transformers.AutoTokenizer.from_pretrained(family.base_folder)(["7", "\n", "<|im_end|>"]).input_ids
    cut = family.plain_model().get_input_embeddings().weight
    assert torch.equal(cut[[7, 10, 15]], whole[[ids[0] for ids in known]].float()) and len(cut) == 16
