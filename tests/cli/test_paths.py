import pytest

from arcring.cli import main
from arcring.errors import UserError
from arcring.tasks.sources import absolute_source
from arcring.telemetry.trackers import require_trackers
from tests.tasks.samples import EXAMPLES

URL = "gs://bucket/x.html"


@pytest.mark.parametrize(
    "arguments",
    [
        ["data", URL],
        ["data", EXAMPLES, "--pack", URL],
        ["score", URL, "--tasks", EXAMPLES],
        ["checkpoints", URL],
        ["export", EXAMPLES, URL],
        ["report", URL],
        ["report", EXAMPLES, "--out", URL],
    ],
)
def test_a_url_is_refused_and_nothing_is_created(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("arcring.cli.report.configure_logging", lambda is_main: None)
    with pytest.raises(SystemExit) as caught:
        main(list(map(str, arguments)))
    assert caught.value.code == 2 and f"{URL} is a URL" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_url_is_refused_as_training_data_and_as_the_lossy_path(monkeypatch):
    with pytest.raises(UserError, match="is a URL"):
        absolute_source(f"{URL}@max_side=3")
    pytest.importorskip("tensorboard")
    monkeypatch.setenv("LOSSY_ARTIFACT_PATH", URL)
    with pytest.raises(UserError, match="is a URL"):
        require_trackers(tensorboard=True, wandb_project=None)
