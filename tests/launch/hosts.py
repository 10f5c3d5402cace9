"""Two hosts on one machine: network namespaces joined by a veth pair, with no route to anything else."""

import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

import pytest

from tests.launch.commands import ENV, started

ADDRESSES = ("10.0.0.1", "10.0.0.2")
# As on Debian, each host's own name resolves to loopback. Node 1 knows node0 by its real address.
ENTER = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'


def _run(*words):
    subprocess.run(words, env=ENV, check=True, capture_output=True, text=True)


class Hosts:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.names = [f"arcring-test-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]

    def create(self):
        for name in self.names:
            _run("ip", "netns", "add", name)
            self._stack.callback(_run, "ip", "netns", "delete", name)
        first, second = self.names
        _run("ip", "-n", first, "link", "add", "name", "eth7", "type", "veth", "peer", "name", "eth7", "netns", second)
        for node, (name, address) in enumerate(zip(self.names, ADDRESSES, strict=True)):
            _run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "eth7")
            for interface in ("lo", "eth7"):
                _run("ip", "-n", name, "link", "set", interface, "up")
            known = ["127.0.0.1 localhost", f"127.0.1.1 node{node}", *[f"{ADDRESSES[0]} node0"] * node]
            (self.folder / f"hosts{node}").write_text("\n".join(known) + "\n")
            _run(*self.command(node, ["true"]))

    def command(self, node, words):
        enter = ["unshare", "--uts", "--mount", "sh", "-c", ENTER, "sh", f"node{node}", self.folder / f"hosts{node}"]
        return ["ip", "netns", "exec", self.names[node], *enter, *words]

    def start(self, node, words, **env):
        log = self.folder / f"log{node}"
        return self._stack.enter_context(started(self.command(node, words), log, **{"GLOO_SOCKET_IFNAME": None} | env))

    def log(self, node):
        return (self.folder / f"log{node}").read_text()

    def logs(self):
        return "\n".join(f"node {node}:\n{self.log(node)}" for node in (0, 1))

    def add_dead_end(self, node):
        """An interface like docker0, whose address the other host cannot reach."""
        for words in ("link add name dead0 type veth peer name dead1", f"address add 10.9.0.{node + 1}/24 dev dead0"):
            _run("ip", "-n", self.names[node], *words.split())
        for interface in ("dead0", "dead1"):
            _run("ip", "-n", self.names[node], "link", "set", interface, "up")
        return "dead0"

    def cut(self):
        """Lose every packet on the way, as a failed switch does: each goes to a hardware address that no one has."""
        for name, other in zip(self.names, reversed(ADDRESSES), strict=True):
            _run("ip", "-n", name, "neighbour", "replace", other, "dev", "eth7", "lladdr", "02:00:00:00:00:99")

    def mend(self):
        for name, other in zip(self.names, reversed(ADDRESSES), strict=True):
            _run("ip", "-n", name, "neighbour", "delete", other, "dev", "eth7")


@contextmanager
def two_hosts(folder):
    if missing := [name for name in ("ip", "unshare") if not shutil.which(name, path=ENV["PATH"])]:
        pytest.skip(f"{missing[0]} is absent: install Debian's iproute2 and util-linux")
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        hosts = Hosts(folder, stack)
        try:
            hosts.create()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces need root and a kernel that has them: {error.stderr.strip()}")
        yield hosts
