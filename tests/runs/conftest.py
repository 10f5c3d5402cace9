import shutil

import pytest

from arcring.checkpoint import recover
from tests.runs.jobs import launch, tiny_flags


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_flags(tmp_path_factory.mktemp("data"))


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def standard(tiny):
    """Seven steps with dropout and augmentation, all saved. Validation follows each epoch, and evaluation the last."""
    flags = "--steps 7 --dropout 0.2 --save-every-steps 1 --keep-last -1 --eval-freq 1 --test-epochs 9"
    return [*tiny, *flags.split()]


@pytest.fixture(scope="session")
def unbroken(standard, tmp_path_factory):
    """The standard run on one rank. Tests must not change it."""
    run = tmp_path_factory.mktemp("unbroken")
    launch(*standard, "--out-dir", run)
    return run


@pytest.fixture(scope="session")
def unbroken_pair(standard, tmp_path_factory):
    """The same on two ranks."""
    run = tmp_path_factory.mktemp("unbroken-pair")
    launch(*standard, "--out-dir", run, ranks=2)
    return run


@pytest.fixture
def finished(unbroken, run):
    """A copy of the unbroken run."""
    recover(shutil.copytree(unbroken, run, symlinks=True))
    return run
