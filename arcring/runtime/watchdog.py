"""Noticing that a process on another host has gone, however long its collectives would wait for it.

Each process keeps an idle TCP connection to the first one. The kernels watch it with keep-alive probes, so a process
that is merely busy is never taken for lost, and a short cut of the link costs nothing.
"""

import socket
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

SILENT_SECONDS = 32
"""A host that answers no probe for this long is lost."""
FINISHED = b"."


class Watchdog:
    """Calls `on_loss` with the cause, in a thread, if this process has not ended `grace` seconds after a loss."""

    def __init__(self, on_loss: Callable[[str], object], grace: float) -> None:
        self._on_loss, self._grace = on_loss, grace
        self._sockets: set[socket.socket] = set()
        self._needed = 1
        self._closed = threading.Event()
        self._reporting = threading.Lock()

    def serve(self, store: dist.Store, needed: int) -> None:
        """On the first process. A loss counts if it leaves fewer than `needed` processes."""
        dual = socket.has_dualstack_ipv6()
        listener = socket.create_server(
            ("", 0), family=socket.AF_INET6 if dual else socket.AF_INET, backlog=4096, dualstack_ipv6=dual
        )
        self._sockets.add(listener)  # It stands for this process in the count.
        self._needed, token = needed, uuid.uuid4().hex
        store.set("watchdog", f"{listener.getsockname()[1]} {token}")
        threading.Thread(target=self._accept, args=(listener, token.encode()), daemon=True).start()

    def connect(self, store: dist.Store, host: str) -> None:
        """On each of the others."""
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
            self._disconnect(b"")  # That passes the loss on to all others.
            if not self._closed.wait(self._grace) and self._reporting.acquire(blocking=False):
                self._on_loss(cause)

    def _disconnect(self, message: bytes) -> None:
        for each in list(self._sockets):
            with suppress(OSError):
                each.sendall(message)
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # Unlike close, this works while forked workers hold the socket.
