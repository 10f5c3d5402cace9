"""The parts of launch/multinode.sh that a shell cannot do.

python -m arcring.runtime.node address MASTER_ADDR                          # how other nodes reach this one
python -m arcring.runtime.node watch PID MASTER_ADDR PORT NODE_RANK NNODES  # end torchrun when the job has lost a node
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

from arcring.runtime.network import is_loopback, route_to

SECONDS_BEFORE_TERM, SECONDS_BEFORE_KILL = 15.0, 6.0
SECONDS_TO_JOIN = 600


def own_address(master: str) -> str:
    """Empty if the route says nothing, which leaves torchrun with the host's name."""
    address = "" if is_loopback(master) else route_to(master).source
    # A name that leads to loopback is this host's own, and is how the others know it.
    return master if is_loopback(address) else address


def watch(torchrun: int, master: str, port: int, is_master: bool, least_nodes: int) -> None:
    """Lives as long as torchrun, which by itself waits up to ten minutes for a node that has gone."""

    def end(cause: str) -> None:
        print(f"multinode.sh: lost a node, so this one ends too: {cause}.", file=sys.stderr, flush=True)
        with suppress(ProcessLookupError):
            os.kill(torchrun, signal.SIGTERM)
            time.sleep(SECONDS_BEFORE_KILL)  # It takes no signal while it waits on a dead link.
            os.kill(torchrun, signal.SIGKILL)

    def start() -> None:
        import torch.distributed as dist

        from arcring.runtime.watchdog import Watchdog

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
    os._exit(0)  # The thread may be inside torch.


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["address", master]:
            print(own_address(master))
        case ["watch", pid, master, port, node_rank, nodes]:
            watch(int(pid), master, int(port), int(node_rank) == 0, int(nodes.partition(":")[0]))
        case _:
            sys.exit(__doc__)
