"""A job that could not run, or could not keep its work, is refused before step 1."""

import errno
import os
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

from arcring.errors import UserError
from arcring.files import user_path
from arcring.training import preflight
from tests.runs.jobs import ending, launch, refused


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://b", "git+ssh://host/x", "simplecache::s3://b", "FILE:///x"])
def test_a_url_is_no_path(url):
    for given in (url, Path(url)):
        with pytest.raises(UserError, match="is a URL"):
            user_path(given)


@pytest.mark.parametrize("path", ["runs/12:30/a", "/data/gs://x", "./gs:/bucket", "arc1:train", "c:/x"])
def test_a_colon_alone_makes_no_url(path):
    assert user_path(path) == Path(path)


@pytest.mark.parametrize(
    "flags", ["", "--dry-run --results-dir", "--init-from", "--eval-only --checkpoint", "--eval-data"]
)
def test_a_url_is_refused_and_nothing_is_created(tiny, tmp_path, flags):
    url = "held=gs://bucket/run" if flags == "--eval-data" else "gs://bucket/run"
    words, env = ([*flags.split(), url], {}) if flags else ([], {"CHECKPOINT_ARTIFACT_PATH": url})
    assert "gs://bucket/run is a URL" in refused(*tiny, *words, env=env, hooks=[partial(work_in, [tmp_path])])
    assert not list(tmp_path.iterdir())


def work_in(folders, rank):
    os.chdir(folders[rank])


def forbid_symlinks(_rank):
    def symlink(*args, **kwargs):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    os.symlink = symlink


def test_a_file_system_without_symbolic_links_is_refused(tiny, run):
    assert "has no symbolic links" in refused(*tiny, "--out-dir", run, ranks=2, hooks=[forbid_symlinks])
    assert not run.exists()


def allow_little_lag(_rank):
    preflight.LAG_SECONDS = 0.3


def show_late(run, rank):
    """Rank 1's view of the run folder appears a second after its first look."""

    def appears(original, link):
        threading.Timer(1, os.symlink, (run, "run")).start()
        return original(link)

    if rank == 1:
        preflight._appears = partial(appears, preflight._appears)


def test_ranks_must_see_one_run_folder_if_only_after_a_while(tiny, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    flags, apart = [*tiny, "--steps", 1, "--out-dir", "run"], partial(work_in, folders)
    message = refused(*flags, ranks=2, hooks=[apart, allow_little_lag])
    assert "do not share the run folder" in message and f"rank 1 in {folders[1] / 'run'}" in message
    assert not list(folders[0].iterdir()) and not list(folders[1].iterdir())
    launch(*flags, ranks=2, hooks=[apart, partial(show_late, folders[0] / "run")])
    assert ending(folders[0] / "run") == ("finished", 1)


def name_no_compiler(_rank):
    """The ranks are forked after torch has read $CXX."""
    torch._inductor.config.cpp.cxx = ("no-such-compiler",)


@pytest.mark.parametrize("more", [[], ["--dry-run"]])
def test_compiling_without_a_compiler_is_refused(tiny, run, more):
    message = refused(*tiny, "--out-dir", run, "--compile", "--steps", 1, *more, hooks=[name_no_compiler])
    assert "C++ compiler" in message and "no-such-compiler" in message and not (run / "status.json").exists()


def test_a_gpu_that_inductor_refuses_runs_uncompiled(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 0))
    with torch.compiler.set_stance("default"):  # Leaving the block undoes the change.
        preflight.require_compiler(torch.device("cuda"))
        assert not torch.compile(lambda _: torch.compiler.is_compiling(), backend="eager")(torch.zeros(1))


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_gpu_preset_without_a_gpu_warns_and_goes_on(tiny, run):
    toy = "--steps 1 --encoder-layers 1 --decoder-layers 1 --width 16 --heads 1 --feed-forward-width 16 --no-compile"
    job = launch(*tiny, *toy.split(), "--data-workers", 0, "--config", "gpu-20", "--device", "auto", "--out-dir", run)
    assert "warning: the preset gpu-20 is sized for a GPU" in job.err and ending(run) == ("finished", 1)


def test_a_wrong_interface_is_named(tiny, run):
    message = refused(*tiny, "--out-dir", run, ranks=2, env={"GLOO_SOCKET_IFNAME": "no-such-0"})
    assert "GLOO_SOCKET_IFNAME is no-such-0" in message and " lo" in message
