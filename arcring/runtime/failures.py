"""Messages for the errors of torch, gloo and NCCL that are no fault of the program."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from arcring.errors import ArcringError, describe_os_error
from arcring.runtime.network import interfaces

MORE_SHARED_MEMORY = (
    "NCCL may need a /dev/shm of 1 GiB or more: use --shm-size 16g in Docker, or an emptyDir of medium Memory in "
    "Kubernetes."
)
NCCL_ADVICE = f"{MORE_SHARED_MEMORY} NCCL_DEBUG=INFO shows more."


def explain(error: BaseException) -> ArcringError | None:
    """The error as a message for the user, or None if it is a fault of the program."""
    if isinstance(error, ArcringError):
        return error
    if isinstance(error, OSError):
        return describe_os_error(error)
    if is_out_of_memory(error):
        return ArcringError(
            f"out of memory ({error}). Set --token-budget or --recompute, or use more ranks or a smaller model."
        )
    if not _is_communication(error):
        return None
    if re.search("ncclUnhandledCudaError|ncclInvalid|/dev/shm", str(error)):
        return ArcringError(f"NCCL failed on this rank ({_detail(error)}). {NCCL_ADVICE}")
    return ArcringError(
        f"another rank has died, or has not answered within --timeout ({_detail(error)}). "
        "Run the same command again to resume."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Outside torch's GPU allocator, only the message tells."""
    words = "DefaultCPUAllocator|bad_alloc|_ALLOC_FAILED|CUDA error: out of memory"
    return bool(_kinds(error) & {"OutOfMemoryError", "MemoryError"} or re.search(words, str(error)))


@contextmanager
def first_contact() -> Iterator[None]:
    """Explain a failure of a group's first exchange. Its cause is the cluster's set-up, so no restart would help."""
    try:
        yield
    except RuntimeError as error:
        if not _is_communication(error):
            raise
        is_nccl = "nccl" in str(error).lower()
        variable = "NCCL_SOCKET_IFNAME" if is_nccl else "GLOO_SOCKET_IFNAME"
        raise ArcringError(
            f"the ranks never connected ({_detail(error)}). Check that {variable} (here "
            f"{os.environ.get(variable) or 'unset'}) names the network interface that leads to the other nodes (one of "
            f"{', '.join(interfaces())}), and that no firewall is between them.{f' {NCCL_ADVICE}' * is_nccl}"
        ) from error


def _kinds(error: BaseException) -> set[str]:
    """The names of the error's classes. Names are compared since torch may not have been imported yet."""
    return {kind.__name__ for kind in type(error).__mro__}


def _is_communication(error: BaseException) -> bool:
    from_library = re.search("gloo/transport|Gloo connectFullMesh|NCCL [Ee]rror", str(error))
    return "DistError" in _kinds(error) or (isinstance(error, RuntimeError) and bool(from_library))


def _detail(error: BaseException) -> str:
    """The first line, and the last before any C++ stack: that is where NCCL gives the cause."""
    message = str(error).partition("\nException raised from")[0]
    lines = [line for line in map(str.strip, message.splitlines()) if line and line != "Last error:"]
    return " ... ".join(dict.fromkeys(lines[:1] + lines[-1:]))
