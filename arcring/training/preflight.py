"""Checks before step 1, which refuse a job that could not run or could not keep its work."""

import errno
import importlib.util
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import uuid
from contextlib import suppress
from pathlib import Path

import torch

from arcring.config.request import Request
from arcring.config.settings import LaunchSettings
from arcring.errors import UserError
from arcring.files import refuse_url
from arcring.runtime.world import World

logger = logging.getLogger(__name__)

GPU_PRESETS = ("gpu", "gpu-20", "arc2")
LAG_SECONDS = 20.0
"""How long a shared file system may take to show another node's new file."""


def refuse_urls(request: Request) -> None:
    """Before the run folder is made. Each path is checked again where it is used."""
    launch, values = request.launch, request.config_values | request.flags
    sources = [re.sub(r"^[^/:=]+=", "", each) for name in ("train_data", "eval_data") for each in values.get(name, ())]
    for path in filter(None, [launch.results_dir, launch.checkpoint, launch.init_from, *sources]):
        refuse_url(path)


def warn_of_gpu_preset(launch: LaunchSettings, device: torch.device) -> None:
    if launch.config in GPU_PRESETS and launch.device == "auto" and device.type == "cpu":
        logger.warning(
            "the preset %s is sized for a GPU, but torch finds none, so it will be very slow. "
            "The presets demo and cpu suit this machine.",
            launch.config,
        )


def require_symlinks(run_dir: Path) -> None:
    link = _probe_path(run_dir)
    try:
        link.symlink_to("target")
        link.readlink()  # Some file systems write a plain file in its place.
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"the file system of {run_dir} has no symbolic links ({error.strerror}), and checkpoints need them. "
            "Choose an --out-dir on a POSIX file system, not on FAT, SMB or a mounted bucket."
        ) from None
    finally:
        with suppress(OSError):
            link.unlink()


def require_shared(run_dir: Path, world: World) -> None:
    """Collective. Every rank must see a file that rank 0 has just made in the run folder."""
    if world.size == 1:
        return

    def make() -> str:
        (probe := _probe_path(run_dir)).touch()
        return probe.name

    probe, deadline = run_dir / world.on_main(make), time.monotonic() + LAG_SECONDS
    try:
        while True:
            absent, late = world.largest(not _is_visible(probe), time.monotonic() > deadline)
            if not absent:
                return
            if late:
                break
            time.sleep(0.2)
        places = world.gather((_is_visible(probe), f"{run_dir.absolute()} on {socket.gethostname()}"))
    finally:
        if world.is_main:
            probe.unlink(missing_ok=True)
    for rank, (visible, place) in enumerate(places):
        if not visible:
            raise UserError(
                f"the nodes do not share the run folder: what rank 0 writes in {places[0][1]} does not reach rank "
                f"{rank} in {place}. Give all nodes one --out-dir on a shared file system, such as NFS or Lustre."
            )


def require_compiler(device: torch.device) -> None:
    """torch.compile builds C++ for a CPU. For a GPU, Triton builds its launchers in C."""
    if "1" in (os.environ.get("TORCHDYNAMO_DISABLE"), os.environ.get("TORCH_COMPILE_DISABLE")):
        return
    if device.type == "cuda":
        language, variable, default = "C", "CC", "gcc" if shutil.which("gcc") or not shutil.which("clang") else "clang"
        if importlib.util.find_spec("triton") is None:
            raise UserError("--compile needs Triton on a GPU. Install it, or use --no-compile.")
    else:
        language, variable, default = "C++", "CXX", "clang++" if sys.platform == "darwin" else "g++"
    compiler, headers = os.environ.get(variable, default), sysconfig.get_path("include")

    def accepts(source: str) -> bool:
        command = [compiler, "-fsyntax-only", "-I", headers, "-x", language.lower(), "-"]
        with suppress(OSError):
            return subprocess.run(command, input=source, text=True, capture_output=True).returncode == 0
        return False

    if not accepts("#include <stdlib.h>"):
        raise UserError(
            f"--compile needs a {language} compiler, but {compiler} is missing or does not work. "
            f"Install one (build-essential on Debian), name one in {variable}, or use --no-compile."
        )
    if not accepts("#include <Python.h>"):
        raise UserError(
            f"--compile needs Python's headers, but there is no Python.h in {headers}. "
            "Install them (python3-dev on Debian), or use --no-compile."
        )


def _probe_path(folder: Path) -> Path:
    """Named like any temporary file, so that the next start clears it after a kill."""
    return folder / f".probe.{uuid.uuid4().hex[:8]}.tmp"


def _is_visible(path: Path) -> bool:
    with suppress(OSError):
        # Opening a folder makes NFS ask the server, and drop its memory that a name in it was absent.
        os.close(os.open(next(each for each in path.absolute().parents if each.is_dir()), os.O_RDONLY))
        return path.exists()
    return False
