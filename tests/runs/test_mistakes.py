"""A mistake of the user's ends every rank with one message that names it, and status 2."""

import sys

import pytest

from tests.runs.jobs import launch, refused

MISTAKES = {
    "--lr -1": "--lr is -1.0, but must be at least 0",
    "--config tniy": "one of the presets",
    "--config {folder}/bad.toml": "Did you mean 'dropout'?",
    "--train-data {folder}/missing": "missing",
    "--eval-data {folder}/bad.json": "bad.json",
    "--ring-size 3": "--ring-size 3 does not divide",
    "--max-side 1": "Raise --max-side",
    "--out-dir {folder}/bad.toml": "another --out-dir",
    "--results-dir {folder}/bad.toml/results": "another path",
    "--results-dir /proc/nowhere": "another path for --results-dir",
    "--out-dir ~no-such-user/run": "no such home folder",
    "--init-from {folder}/missing": "missing does not exist",
    "--checkpoint {folder}": "--checkpoint goes with --eval-only",
    "--eval-only --checkpoint {folder}": "holds no checkpoint",
    "--keep-best score": "--test-epochs",
}


@pytest.mark.parametrize(("flags", "named"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_gives_one_message_and_status_2_on_every_rank(tiny, tmp_path, run, flags, named):
    (tmp_path / "bad.toml").write_text("dropuot = 0.1")
    (tmp_path / "bad.json").write_text('{"train": [{"input": [[1, 2], [3]], "output": [[1]]}], "test": []}')
    words = [word.format(folder=tmp_path) for word in flags.split()]
    assert named in refused(*tiny, "--out-dir", run, "--steps", 1, *words, ranks=2)
    assert not (run / "metrics.jsonl").exists() and not (run / "status.json").exists()


@pytest.mark.parametrize("flags", ["--eval-only --checkpoint", "--init-from"])
def test_a_damaged_checkpoint_that_is_named_is_refused_on_every_rank(finished, tmp_path, flags):
    (finished / "latest/__0_0.distcp").write_bytes(b"short")
    message = refused(*flags.split(), finished / "latest", "--out-dir", tmp_path / "new", ranks=2)
    assert message.count("is damaged") == 1


@pytest.mark.parametrize("flags", ["--stepz 3", "--steps many", "--batch 3"])
def test_a_flag_that_cannot_be_read_is_named_by_rank_0_alone(flags):
    alone, together = (launch(*flags.split(), ranks=ranks, status=2) for ranks in (1, 2))
    assert flags.split()[0] in alone.err and together.err == alone.err and not together.out


def hide_tensorboard(_rank):
    sys.modules["tensorboard"] = None


def test_a_missing_extra_is_refused_before_the_run_is_touched(standard, finished):
    status = (finished / "status.json").read_text()
    message = refused(*standard, "--out-dir", finished, "--steps", 9, "--tensorboard", hooks=[hide_tensorboard])
    assert "arcring[tensorboard]" in message and (finished / "status.json").read_text() == status


def test_a_world_size_without_a_launcher_is_refused(tiny):
    assert "MASTER_ADDR is not set" in refused(*tiny, env={"WORLD_SIZE": 2, "MASTER_ADDR": ""})


def test_a_model_that_cannot_fit_is_refused_before_it_is_allocated(tiny, run):
    for own in ([], ["--model-class", "tests.own_code:Looped"]):
        message = refused(*tiny, "--width", 65536, "--head-dim", 4096, "--decoder-layers", 400, *own, "--out-dir", run)
        assert "parameters, so each rank needs at least" in message and "--dry-run" in message
