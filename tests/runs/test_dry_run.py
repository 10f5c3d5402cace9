"""What --dry-run foretells, against real runs. Real times need a quiet machine, and are in the manual."""

import json
from functools import partial

import pytest

from arcring.telemetry.records import read_records
from arcring.training import capacity
from arcring.training.dry_run import steps
from tests.runs.jobs import contents, launch, read_json, wrap

MIB = 1 << 20


def short_trials(_rank):
    steps.MOST_REPEATS, steps.LONGEST_BATCH_S = 2, 1.0


def with_room(room, _rank):
    """A machine that has `room` bytes free for each rank."""
    capacity.free_host_bytes = lambda node_size: room


def dry_run(*flags, room=None, hooks=(), **options):
    hooks = [short_trials, *hooks, *([partial(with_room, room)] if room else [])]
    job = launch(*flags, "--dry-run", "--json", hooks=hooks, **options)
    return json.loads(job.out), job.err


def true_peak(*flags, run, **options):
    launch(*flags, "--out-dir", run, **options)
    return max(line.get("memory_peak", 0) for line in read_records(run / "metrics.jsonl"))


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Two steps, of which one has episodes of 2x2 and the other also some of 12x12. Activations fill the memory."""
    folder = tmp_path_factory.mktemp("uneven")
    for number, side in enumerate([2] * 13 + [12] * 3):
        pairs = [{"input": [[number % 10] * side] * side, "output": [[colour] * side] * side} for colour in range(4)]
        (folder / f"{number}.json").write_text(json.dumps({"train": pairs[:3], "test": pairs[3:]}))
    model = "--config tiny --width 16 --heads 1 --encoder-layers 4 --decoder-layers 4 --feed-forward-width 1024"
    return [*model.split(), "--train-data", folder, "--eval-data", "--batch-size", 8, "--steps", 2, "--device", "cpu"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_peak_memory_is_foretold(uneven, run, ranks):
    foretold, err = dry_run(*uneven, "--out-dir", run, ranks=ranks)
    assert not err and not run.exists()
    assert foretold["fits"] and foretold["measured"] and foretold["train_seconds"] > 0 and foretold["steps"] == 2
    assert 0.9 < foretold["peak_memory_bytes"] / true_peak(*uneven, run=run, ranks=ranks) < 1.5
    assert foretold["parameters"] == read_json(run / "config.json")["parameters"]


def test_a_batch_that_is_too_large_gets_flags_under_which_the_run_fits(uneven, run):
    foretold, err = dry_run(*uneven, "--out-dir", run, room=230 * MIB)
    flags = foretold["flags_to_fit"]
    assert not foretold["fits"] and foretold["measured"] and " ".join(flags) in err
    assert set(flags[::2]) <= {"--token-budget", "--recompute"}
    assert true_peak(*uneven, *flags, run=run) < foretold["memory_available_bytes"] < foretold["peak_memory_bytes"]


def test_a_model_that_is_too_large_is_not_built_and_gets_a_smaller_size(tiny, run):
    huge = [*tiny, "--width", 65536, "--heads", 4096, "--feed-forward-width", 262144, "--steps", 2]
    foretold, _ = dry_run(*huge, "--out-dir", run, room=400 * MIB)
    assert not foretold["measured"] and foretold["peak_memory_bytes"] > 16 * foretold["parameters"] > 10**12
    assert true_peak(*huge, *foretold["flags_to_fit"], run=run) < foretold["memory_available_bytes"]


def steps_take_two_seconds(_rank):
    wrap("arcring.training.dry_run:take_steps", lambda original, *arguments: (0.75, 0.5))


def test_the_time_is_that_of_the_steps_that_are_left(finished):
    before, flags = contents(finished), ["--out-dir", finished, "--batch-size", 2, "--grad-accum", 2]
    foretold, _ = dry_run(*flags, "--steps", 13, hooks=[steps_take_two_seconds])
    assert (foretold["steps_done"], foretold["steps"]) == (7, 13)
    assert foretold["train_seconds"] == pytest.approx(2 * (5 * 0.75 + 3 * 0.5))  # Two epochs of 5 batches in 3 steps.
    timed, _ = dry_run(*flags, "--train-minutes", 100, hooks=[steps_take_two_seconds])
    assert 5900 < timed["train_seconds"] < 6001 and timed["steps"] == 7 + round(timed["train_seconds"] / 1.75)
    assert contents(finished) == before


def test_json_needs_a_dry_run():
    assert "--json goes with --dry-run" in launch("--json", status=2).err
