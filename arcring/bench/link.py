"""Two ranks of one machine, joined by a link whose rate can be limited. It needs Linux, root and iproute2.

Each rank connects from a thread that has a network namespace of its own. The namespaces have no names, so they and the
link vanish with the ranks, and the machine's own network is never touched.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch.distributed as dist

from arcring.errors import UserError
from arcring.runtime.world import World

CLONE_NEWNET = 0x40000000
INTERFACE = "arcring0"
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


@dataclass(frozen=True)
class Link:
    group: dist.ProcessGroup
    _inside: ThreadPoolExecutor

    def limit(self, bits_per_second: float | None) -> None:
        """Limit what this rank sends, or with None lift the limit."""
        queue = "pfifo limit 10000"
        if bits_per_second is not None:
            queue = f"tbf rate {bits_per_second:.0f}bit burst 80kb limit 64mb"  # One large segment at once; no loss.
        self._inside.submit(_run, f"tc qdisc replace dev {INTERFACE} root {queue}").result()


@contextmanager
def private_link(world: World) -> Iterator[Link]:
    """Collective."""
    if sys.platform != "linux" or not world.size == world.node_size == 2 or world.device.type != "cpu":
        raise UserError("--parts link needs 2 CPU ranks on one Linux machine. Use --ranks 2 --device cpu.")
    with ThreadPoolExecutor(1) as inside:
        group = inside.submit(_connect, world).result()
        link = Link(group, inside)
        world.on_all(lambda: link.limit(1e9))  # A kernel may lack this queue.
        yield link
        dist.destroy_process_group(group)


def _connect(world: World) -> dist.ProcessGroup:
    world.on_all(_leave_the_network)
    peer = world.gather(threading.get_native_id())[1]
    world.on_main(lambda: _run(f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {peer}"))
    world.on_all(lambda: _run(f"ip address add 10.0.0.{world.rank + 1}/24 dev {INTERFACE}"))
    world.on_all(lambda: _run(f"ip link set {INTERFACE} up"))
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME=INTERFACE):
        return dist.new_group(backend="gloo", timeout=world.timeout)


def _leave_the_network() -> None:
    """Only this thread, and what it starts, moves. Connections that are open stay so."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        reason = os.strerror(ctypes.get_errno())
        raise UserError(f"--parts link cannot make a network namespace: {reason}. Run it as root.")


def _run(command: str) -> None:
    name, *arguments = command.split()
    if (program := shutil.which(name, path=SEARCH_PATH)) is None:
        raise UserError(f"--parts link needs the program {name}. Install iproute2.")
    if (result := subprocess.run([program, *arguments], capture_output=True, text=True)).returncode:
        raise UserError(f"--parts link could not run `{command}`: {result.stderr.strip()}")
