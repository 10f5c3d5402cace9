"""How hosts reach each other, and how they notice that one has gone. Importing this does not import torch.

launch/multinode.sh runs it for what a shell cannot do:

python -m arcring.runtime.network address MASTER_ADDR                          # how other nodes reach this one
python -m arcring.runtime.network watch PID MASTER_ADDR PORT NODE_RANK NNODES  # end torchrun once a node is lost
"""

import fcntl
import ipaddress
import os
import signal
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from arcring.errors import UserError

if TYPE_CHECKING:
    from torch.distributed import Store

SIOCGIFADDR = 0x8915
SILENT_SECONDS = 32
"""A host that answers no probe for this long is lost."""
FINISHED = b"."
SECONDS_BEFORE_TERM, SECONDS_BEFORE_KILL = 15.0, 6.0
SECONDS_TO_JOIN = 600


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")


class Route(NamedTuple):
    source: str
    destination: str

    @property
    def leaves_host(self) -> bool:
        return self.source != self.destination and not is_loopback(self.destination)


def route_to(host: str) -> Route:
    """The addresses at both ends of a connection to `host`. They are empty if it is unknown or unreachable."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)  # For UDP this looks the route up, and sends nothing.
                return Route(*(end[0].partition("%")[0] for end in (probe.getsockname(), probe.getpeername())))
    return Route("", "")


def interfaces() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def interface_of(address: str) -> str | None:
    """The interface that has this address. Linux only."""
    packed = ipaddress.ip_address(address).packed
    if len(packed) == 16:
        with suppress(OSError):
            rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
            return next((row[-1] for row in rows if row[0] == packed.hex()), None)
    for name in interfaces():
        with suppress(OSError), socket.socket() as probe:
            if fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24] == packed:
                return name
    return None


def require_interfaces(nccl: bool) -> None:
    """Refuse a GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME that names no interface of this host."""
    names, wrong = interfaces(), None
    if not set(_listed(os.environ.get("GLOO_SOCKET_IFNAME", ""))) <= set(names):
        wrong = "GLOO_SOCKET_IFNAME"
    if nccl and (wanted := os.environ.get("NCCL_SOCKET_IFNAME")):
        # NCCL takes a list of prefixes. A leading ^ excludes them, and = makes them whole names.
        excluding, exact = wanted.startswith("^"), wanted.removeprefix("^").startswith("=")
        listed = _listed(wanted.lstrip("^="))
        if not any((name in listed if exact else name.startswith(listed)) != excluding for name in names):
            wrong = "NCCL_SOCKET_IFNAME"
    if wrong:
        raise UserError(
            f"{wrong} is {os.environ[wrong]}, but the network interfaces of {socket.gethostname()} are "
            f"{', '.join(names)}. Name the one that leads to the other nodes, or unset it."
        )


def _listed(names: str) -> tuple[str, ...]:
    return tuple(name.partition(":")[0] for name in names.split(",") if name)  # eth0:1 is an address of eth0.


def choose_gloo_interface(routes: list[Route], rank: int) -> None:
    """Make gloo reachable from the job's other hosts, given each rank's route to the rendezvous.

    By itself gloo listens on the address of the host's name, which is often loopback.
    """
    remote = next(route.source for route in routes if route.leaves_host)
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    by_name = route_to(socket.gethostname())
    if not by_name.source or is_loopback(by_name.source) or by_name.leaves_host:
        # The host that runs the rendezvous may reach it over loopback, and then uses its route to another host.
        route = routes[rank] if routes[rank].leaves_host else route_to(remote)
        if route.source and (interface := interface_of(route.source)):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


class Watchdog:
    """Calls `on_loss` with the cause, in a thread, if this process has not ended `grace` seconds after a loss.

    Each process keeps an idle TCP connection to the first one. The kernels watch it with keep-alive probes, so a
    process that is merely busy is never taken for lost, and a short cut of the link costs nothing.
    """

    def __init__(self, on_loss: Callable[[str], object], grace: float) -> None:
        self._on_loss, self._grace = on_loss, grace
        self._sockets: set[socket.socket] = set()
        self._needed = 1
        self._closed = threading.Event()
        self._reporting = threading.Lock()

    def serve(self, store: "Store", needed: int) -> None:
        """Called by the first process. A loss counts if it leaves fewer than `needed` processes."""
        dual = socket.has_dualstack_ipv6()
        listener = socket.create_server(
            ("", 0), family=socket.AF_INET6 if dual else socket.AF_INET, backlog=4096, dualstack_ipv6=dual
        )
        self._sockets.add(listener)  # With it, the set has one socket for each live process.
        self._needed, token = needed, uuid.uuid4().hex
        store.set("watchdog", f"{listener.getsockname()[1]} {token}")
        threading.Thread(target=self._accept, args=(listener, token.encode()), daemon=True).start()

    def connect(self, store: "Store", host: str) -> None:
        """Called by each of the other processes."""
        port, token = store.get("watchdog").split()
        connection = socket.create_connection((host, int(port)), SILENT_SECONDS)
        connection.settimeout(None)
        connection.sendall(token)
        self._sockets.add(connection)
        threading.Thread(target=self._watch, args=(connection, host), daemon=True).start()

    def close(self) -> None:
        """Stop watching, and tell the others that this process has finished its work."""
        self._closed.set()
        self._disconnect(FINISHED)

    def _accept(self, listener: socket.socket, token: bytes) -> None:
        with suppress(OSError):
            while True:
                connection, (host, *_) = listener.accept()
                threading.Thread(target=self._admit, args=(connection, host, token), daemon=True).start()

    def _admit(self, connection: socket.socket, host: str, token: bytes) -> None:
        """The token keeps a port scanner's visit from ending the job."""
        with suppress(OSError), connection:
            if connection.recv(len(token), socket.MSG_WAITALL) == token:
                self._sockets.add(connection)
                self._watch(connection, host.removeprefix("::ffff:"))

    def _watch(self, connection: socket.socket, host: str) -> None:
        cause = f"the process on {host} has ended"
        try:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": SILENT_SECONDS}.items():
                if hasattr(socket, option):  # macOS lacks the first.
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
            if connection.recv(1) == FINISHED:
                return
        except ConnectionResetError:
            pass
        except OSError:
            cause = f"{host} has not answered for {SILENT_SECONDS} seconds"
        self._sockets.discard(connection)
        if len(self._sockets) < self._needed:
            self._disconnect(b"")  # The other processes see their connections close, and so learn of the loss.
            if not self._closed.wait(self._grace) and self._reporting.acquire(blocking=False):
                self._on_loss(cause)

    def _disconnect(self, message: bytes) -> None:
        for each in list(self._sockets):
            with suppress(OSError):
                each.sendall(message)
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # Unlike close, this works while forked workers hold the socket.


def own_address(master: str) -> str:
    """This node's address on the route to `master`. If it is empty, torchrun uses the host's name."""
    address = "" if is_loopback(master) else route_to(master).source
    # If `master` resolves to loopback, this host is the master, and the others reach it by that name.
    return master if is_loopback(address) else address


def watch(torchrun: int, master: str, port: int, is_master: bool, least_nodes: int) -> None:
    """End torchrun once a node is lost, for which it would wait ten minutes. This process ends when torchrun does."""

    def end(cause: str) -> None:
        print(f"multinode.sh: lost a node, so this one ends too: {cause}.", file=sys.stderr, flush=True)
        with suppress(ProcessLookupError):
            os.kill(torchrun, signal.SIGTERM)
            time.sleep(SECONDS_BEFORE_KILL)  # torchrun ignores SIGTERM while it waits on a dead link.
            os.kill(torchrun, signal.SIGKILL)

    def start() -> None:
        import torch.distributed as dist

        store = dist.PrefixStore("arcring", dist.TCPStore(master, port, timeout=timedelta(seconds=SECONDS_TO_JOIN)))
        watchdog = Watchdog(end, SECONDS_BEFORE_TERM)
        if is_master:
            watchdog.serve(store, least_nodes)
        else:
            watchdog.connect(store, master)

    threading.Thread(target=start, daemon=True).start()
    with suppress(ProcessLookupError):
        while True:
            os.kill(torchrun, 0)
            time.sleep(0.2)
    os._exit(0)  # A normal exit could hang, since the other thread may be inside torch.


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["address", master]:
            print(own_address(master))
        case ["watch", pid, master, port, node_rank, nodes]:
            watch(int(pid), master, int(port), int(node_rank) == 0, int(nodes.partition(":")[0]))
        case _:
            sys.exit(__doc__)
