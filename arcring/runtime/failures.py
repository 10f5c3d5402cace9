"""Messages for the errors of torch, gloo and NCCL that are no fault of the program."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from arcring.errors import ArcringError, describe_os_error
from arcring.runtime.network import interfaces

SHARED_MEMORY = "/dev/shm"
ENOUGH_SHARED_MEMORY = 1 << 30
MORE_SHARED_MEMORY = "Enlarge it: --shm-size 16g in Docker, or an emptyDir of medium Memory in Kubernetes."


def explain(error: BaseException) -> ArcringError | None:
    """The error as a message for the user, or None if it is a fault of the program."""
    if isinstance(error, ArcringError):
        return error
    if isinstance(error, OSError):
        return describe_os_error(error)
    if _kinds(error) & {"OutOfMemoryError", "MemoryError"} or "DefaultCPUAllocator" in str(error):
        return ArcringError(
            f"out of memory ({error}). Set --token-budget or --recompute, or use more ranks or a smaller model."
        )
    if _lacks_shared_memory(error):
        return ArcringError(f"out of shared memory ({_detail(error)}). {_shared_memory()} {MORE_SHARED_MEMORY}")
    if not _is_communication(error):
        return None
    if re.search("ncclUnhandledCudaError|ncclInvalid", str(error)):
        return ArcringError(f"NCCL failed on this rank ({_detail(error)}). NCCL_DEBUG=INFO shows more.")
    return ArcringError(
        f"another rank has died, or has not answered within --timeout ({_detail(error)}). "
        "Run the same command again to resume."
    )


@contextmanager
def first_contact() -> Iterator[None]:
    """Around a group's first exchange. A failure there comes from the cluster's set-up, so a restart would not help."""
    try:
        yield
    except RuntimeError as error:
        if not _is_communication(error):
            raise
        advice = _network_advice("NCCL" if "nccl" in str(error).lower() else "GLOO")
        if _lacks_shared_memory(error):
            advice = f"{_shared_memory()} {MORE_SHARED_MEMORY}"
        raise ArcringError(f"the ranks never connected ({_detail(error)}). {advice}") from error


def small_shared_memory() -> str | None:
    """What to say if /dev/shm is as small as containers make it by default."""
    with suppress(OSError):
        if shutil.disk_usage(SHARED_MEMORY).total < ENOUGH_SHARED_MEMORY:
            return f"{_shared_memory()} NCCL may need more. {MORE_SHARED_MEMORY}"
    return None


def _network_advice(library: str) -> str:
    variable = f"{library}_SOCKET_IFNAME"
    advice = (
        f"Check that {variable} (here {os.environ.get(variable) or 'unset'}) names the network interface that leads "
        f"to the other nodes (here one of {', '.join(interfaces())}), and that no firewall is between them."
    )
    return f"{advice} {small_shared_memory() or 'NCCL_DEBUG=INFO shows more.'}" if library == "NCCL" else advice


def _shared_memory() -> str:
    try:
        total, _, free = shutil.disk_usage(SHARED_MEMORY)
    except OSError:
        return f"There is no {SHARED_MEMORY}."
    return f"{SHARED_MEMORY} holds {total >> 20:,} MiB, of which {free >> 20:,} are free."


def _kinds(error: BaseException) -> set[str]:
    """By name, since a program may fail before it has imported torch."""
    return {kind.__name__ for kind in type(error).__mro__}


def _is_communication(error: BaseException) -> bool:
    from_library = re.search("gloo/transport|Gloo connectFullMesh|NCCL [Ee]rror", str(error))
    return "DistError" in _kinds(error) or (isinstance(error, RuntimeError) and bool(from_library))


def _lacks_shared_memory(error: BaseException) -> bool:
    """In the words of NCCL, and of torch for a data worker's tensors."""
    signs = r"/dev/shm/nccl|shared memory segment|shared memory ?\(?shm|your shared memory limit|file </torch_"
    return isinstance(error, RuntimeError) and bool(re.search(signs, str(error)))


def _detail(error: BaseException) -> str:
    """The first line, and the last before any C++ stack: that is where NCCL gives the cause."""
    message = str(error).partition("\nException raised from")[0]
    lines = [line for line in map(str.strip, message.splitlines()) if line and line != "Last error:"]
    return " ... ".join(dict.fromkeys(lines[:1] + lines[-1:]))
