"""The layers of settings, through whole launches."""

from tests.runs.jobs import ending, launch, read_json


def test_a_run_takes_its_settings_from_every_layer(tiny, run, tmp_path):
    path = tmp_path / "f.toml"
    small = "encoder_layers = 1\ndecoder_layers = 1\nupright_share = 0.3\nmin_context_pairs = 1\nsteps = 4\n"
    path.write_text(f"{small}epochs = 1\nlr = 0.01")
    flags = [*tiny, "--config", path, "--out-dir", run, "--ring-size", "none", "--wandb-project", "none"]
    launch(*flags, "--task-embedding")
    path.write_text(f"{small}epochs = 5")
    assert "no longer sets lr, so the run keeps its saved 0.01" in launch(*flags).err
    assert ending(run) == ("finished", 4)

    launch("--out-dir", run, "--upright-share", 0.3, "--steps", 5)
    settings = read_json(run / "config.json")["settings"]
    assert ending(run) == ("finished", 5) and (settings["lr"], settings["wandb_project"]) == (0.01, None)

    launch("--out-dir", run, "--eval-only", "--upright-share", 0.3, "--context-pairs", 0, "--views", 1)
    assert read_json(run / "results/eval/scores.json")["step"] == 5
    launch(*flags, "--init-from", run, "--out-dir", tmp_path / "child", "--steps", 1)
    assert read_json(tmp_path / "child/config.json")["settings"]["task_embedding"]
