import json
import math
import socket
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from arcring.bench.link import private_link
from arcring.bench.measurement import Variant, agreement, ratio, time_variants
from arcring.bench.memory import peak_bytes
from arcring.errors import ArcringError, UserError
from arcring.runtime.world import World, join_world
from tests.bench.commands import run, run_all, toy_flags
from tests.pretrained.models import save_model
from tests.ranks import run_ranks

ALONE = World(torch.device("cpu"))


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return toy_flags(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return ["--pretrained", save_model(tmp_path_factory.mktemp("llama"), "llama")]


@pytest.fixture(scope="module")
def on_three_ranks(flags):
    """Three, since a ring of two hides a baseline's mask that travels the wrong way."""
    commands = {
        "attention": ["attention", "--tokens", "50", "--window", "7", "--plan-rings", "8"],
        "step": ["step"],
        "memory": ["memory", "--parts", "activations", "--sides", "12", "16"],
        "checkpoint": ["checkpoint"],
    }
    ending = ["--repeats", "1", "--json", *flags]
    return run_ranks(run_all, 3, {name: ["bench", *argv, *ending] for name, argv in commands.items()})


@pytest.fixture(scope="module")
def on_one_rank(flags, pretrained):
    commands = {
        "generate": ["generate", "--json", *flags],
        "ddp": ["step", "--repeats", "1", "--json", *flags[4:], *pretrained],
        "search": [
            "search",
            "--tasks",
            flags[-2],
            *pretrained,
            *["--views", "2", "--sample", "2", "--threads", "1", "--json"],
        ],
        "options": ["step", "--against", "options", "--repeats", "1", "--json", *flags],
        "memory": ["memory", "--parts", "options", "--json", *flags],
        "unknown": ["speed"],
        "repeats": ["step", "--repeats", "0"],
        "profile": ["step", "--profile"],
        "ranks": ["step", "--ranks", "2"],
        "link": ["attention", "--parts", "link", *flags],
        "rate": ["attention", "--link-mbit", "0"],
        "help": ["step", "--help"],
    }
    return run_ranks(run_all, 1, {name: ["bench", *argv] for name, argv in commands.items()})[0]


def test_attention_and_its_peers_compute_the_same(on_three_ranks):
    figures = on_three_ranks[0]["attention"].figures
    for title in "54 causal tokens", "batches":
        assert 0 < figures[f"{title}: largest difference in out, dq, dk and dv"]["value"] < 1e-4
        assert figures[f"{title}: speed against torch's ring"]["value"] > 0
        assert figures[f"{title}: speed against no exchange"]["value"] > 0
    assert 0 < figures["a window of 7 in 54 tokens: largest difference in out, dq, dk and dv"]["value"] < 1e-4
    assert figures["a window of 7 in 54 tokens: speed against the causal call"]["value"] > 0
    assert figures["balanced, ring of 8: bytes against zigzag"]["value"] <= 0.5
    assert figures["balanced, ring of 8: busiest rank's work against the mean"]["value"] >= 1


def over_a_link(flags):
    """Seconds for a megabit at 5 Mbit/s beyond the burst, the benchmark's result, and whether the network changed."""
    interfaces = socket.if_nameindex()
    try:
        with join_world("cpu") as world, private_link(world) as link:
            link.limit(5e6)
            dist.barrier()
            start = time.perf_counter()
            dist.broadcast(torch.zeros(125_000 + 82_000, dtype=torch.uint8), 0, link.group)
            dist.barrier()
            seconds = time.perf_counter() - start
    except UserError as error:
        return str(error)
    result = run("bench", "attention", "--parts", "link", "--repeats", "1", "--json", *flags)
    return seconds, result, socket.if_nameindex() != interfaces


def test_the_link_is_limited_and_private(flags):
    if isinstance(outcome := run_ranks(over_a_link, 2, flags, timeout=60)[0], str):
        pytest.skip(outcome)
    seconds, result, changed = outcome
    assert seconds > 0.15 and not changed
    assert result.figures["link: balanced's speed against its own with no limit"]["value"] > 0
    assert result.figures["link: largest difference in out, dq, dk and dv"]["value"] < 1e-4


def test_every_baseline_makes_the_same_step(on_three_ranks):
    figures = on_three_ranks[0]["step"].figures
    assert sum("against" in name for name in figures) == 4
    assert figures["largest difference in loss and gradient norm"]["value"] < 1e-4
    assert 0 < figures["final loss"]["value"] < 5
    assert 0 < figures["share of the peak"]["value"] < 1


def test_a_ring_shares_out_memory_that_grows_linearly(on_three_ranks):
    figures = on_three_ranks[0]["memory"].figures
    assert figures["one layer, 5,120 + 514 tokens: bytes a token against the shortest"]["value"] <= 1.05
    assert 0.9 < figures["2,880 + 290 tokens: all of a ring of 3 against one rank"]["value"] < 1.5


def test_both_checkpoints_hold_the_state(on_three_ranks):
    figures = on_three_ranks[0]["checkpoint"].figures
    assert figures["tensors that differ once loaded"]["value"] == 0
    assert figures["pause against dcp.save"]["value"] > 0


def test_only_rank_0_prints(on_three_ranks):
    assert {result.out for rank in on_three_ranks[1:] for result in rank.values()} == {""}


def test_generation_gives_the_baselines_answers(on_one_rank):
    figures = on_one_rank["generate"].figures
    assert figures["share of answers that are the same with no cache"]["value"] == 1
    assert len(figures["speed against no cache"]["samples"]) == 3


def test_a_pretrained_model_is_compared_with_both_forms_of_ddp(on_one_rank):
    figures = on_one_rank["ddp"].figures
    assert figures["largest difference in loss and gradient norm"]["value"] < 1e-4
    assert len([name for name in figures if name.startswith("speed against DDP")]) == 2


def test_search_and_rescoring_take_fewer_calls_for_the_same_results(on_one_rank):
    figures, totals = on_one_rank["search"].figures, json.loads(on_one_rank["search"].out)
    for ours, theirs in [("search", "plain_search"), ("rescoring", "plain_rescoring"), ("greedy", "transformers")]:
        assert 0 < totals[ours]["model_calls"] < totals[theirs]["model_calls"] and totals[theirs]["seconds"] > 0
    assert figures["search: share of views with the same grids"]["value"] == 1
    assert 0 < figures["rescoring: largest difference in log-probability"]["value"] < 1e-4


def test_each_option_has_a_time_and_a_memory(on_one_rank):
    times, sizes = on_one_rank["options"].figures, on_one_rank["memory"].figures
    names = [name.removeprefix("time with ") for name in times if name.startswith("time with")]
    assert len(names) == 6
    assert all(f"{name}: MiB more in a step" in sizes for name in names)
    for option, figure in ("--recompute block", "more in a step"), ("--optimizer-dtype bfloat16", "at rest"):
        assert sizes[f"{option}: MiB {figure}"]["value"] < sizes[f"the settings given: MiB {figure}"]["value"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("unknown", "Choose from"),
        ("repeats", "--repeats is 0"),
        ("profile", "arcring train"),
        ("ranks", "torchrun"),
        ("link", "--ranks 2"),
        ("rate", "from 1 to"),
    ],
)
def test_a_mistake_gets_one_message(on_one_rank, name, words):
    assert on_one_rank[name].status == 2
    assert words in on_one_rank[name].err


def test_help_names_the_flags(on_one_rank):
    assert "--against" in on_one_rank["help"].out


def test_one_command_starts_its_own_ranks(flags):
    command = [sys.executable, "-m", "arcring", "bench", "step", "--against", "one-rank", "--repeats", "2", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert "ranks 2" in result.stdout
    assert "speed against one rank" in result.stdout


def test_a_race_warms_up_and_turns_the_order():
    calls = []
    variants = {name: Variant(lambda given, name=name: lambda: calls.append(f"{name}{given}")) for name in "ab"}
    timings = time_variants(ALONE, variants, 0, [1, 2])
    assert calls == ["a0", "b0", "a1", "b1", "b2", "a2"]
    assert [len(each.seconds) for each in timings.values()] == [2, 2]


@pytest.mark.parametrize("difference", [0.2, math.inf, math.nan])
def test_contenders_that_disagree_get_no_figures(difference):
    with pytest.raises(ArcringError, match="did not compute the same"):
        agreement(ALONE, "difference", [0.0, difference], 0.1)


def test_a_ratio_has_its_spread():
    figure = ratio("speed", [2, 10], [1, 2])
    assert (figure.value, figure.samples) == (4, [2, 5])
    assert "(2 to 5)" in figure.describe(5)


def test_an_interval_keeps_rounds_paired_and_narrows_with_more_of_them():
    assert ratio("speed", [2, 4], [1, 1]).interval is None
    assert ratio("speed", [2, 20, 6, 200, 8], [1, 10, 3, 100, 4]).interval == (2, 2)
    (low, high), (higher, lower) = (ratio("speed", [1, 3] * n, [1, 1] * n).interval for n in (5, 50))
    assert low < higher < 2 < lower < high
    assert lower - higher == pytest.approx(2 * 1.96 / 100**0.5, abs=0.03)


def test_the_peak_counts_what_is_held_at_once():
    def work():
        kept = torch.empty(1000, dtype=torch.uint8)
        for _ in range(3):
            torch.empty(500, dtype=torch.uint8)
        return kept

    assert peak_bytes(work, ALONE.device) == 1500
