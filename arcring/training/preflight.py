"""Checks before step 1, which refuse a job that could not run or could not keep its work."""

import errno
import logging
import os
import re
import socket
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
        refuse_url(str(path))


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
    """Try torch.compile on one addition. On a GPU that Inductor does not support, turn it off instead."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 7:
        logger.warning("torch.compile needs a GPU of compute capability 7.0 or more, so this run is not compiled")
        torch.compiler.set_stance("force_eager")
        return
    try:
        torch.compile(lambda tensor: tensor + 1)(torch.zeros(2, device=device))
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"--compile does not work here ({cause}). It needs a C++ compiler and Python's headers (build-essential "
            "and python3-dev on Debian), and Triton on a GPU. Install them, or use --no-compile."
        ) from None


def _probe_path(folder: Path) -> Path:
    """Named like any temporary file, so that the next start clears it after a kill."""
    return folder / f".probe.{uuid.uuid4().hex[:8]}.tmp"


def _is_visible(path: Path) -> bool:
    with suppress(OSError):
        # Opening a folder makes NFS ask the server, and drop its memory that a name in it was absent.
        os.close(os.open(next(each for each in path.absolute().parents if each.is_dir()), os.O_RDONLY))
        return path.exists()
    return False
