"""This host's addresses and network interfaces."""

import fcntl
import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from arcring.errors import UserError

SIOCGIFADDR = 0x8915


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")


class Route(NamedTuple):
    source: str
    destination: str

    @property
    def leaves_host(self) -> bool:
        return self.source != self.destination and not is_loopback(self.destination)


def route_to(host: str) -> Route:
    """Both ends are empty if the name is unknown or has no route."""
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
        # The host of the rendezvous may reach that over loopback, so it takes the route to another host.
        route = routes[rank] if routes[rank].leaves_host else route_to(remote)
        if route.source and (interface := interface_of(route.source)):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
