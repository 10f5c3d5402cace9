"""How ranks find each other through the launcher's store, and make the default process group."""

import functools
import json
import os
import socket
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from arcring.errors import ArcringError, UserError
from arcring.runtime.device import choose_device
from arcring.runtime.network import Route, Watchdog, choose_gloo_interface, is_loopback, require_interfaces, route_to
from arcring.runtime.stopping import Background, StopSignal

SECONDS_TO_CONNECT = 30.0
SECONDS_TO_NOTICE_A_LOSS = 20.0
"""How long a rank gets to fail by itself, with its own message, once another node is lost."""
SECONDS_FOR_LATE_RANKS = 8.0
"""How long a rank that has been told to stop still waits for the others to start."""
SECONDS_TO_REPORT = 20.0
"""How long a rank that cannot start waits for the others, to tell them so."""
SECONDS_TO_REACH_TORCHRUN = 30.0


def init_process_group(
    wanted: str, size: int, node_size: int, timeout: timedelta, stop_signal: StopSignal | None, stack: ExitStack
) -> torch.device:
    """Returns this rank's device, and leaves on `stack` what ends the group."""
    try:
        device = choose_device(wanted, int(os.environ.get("LOCAL_RANK", 0)), node_size)
        require_interfaces(nccl=device.type == "cuda" and size > 1)
    except UserError as error:
        if size > 1:
            report_failure(str(error))
        raise
    store: dist.Store = dist.HashStore()
    rank, several_hosts = 0, False
    if size > 1:
        store, members = meet(device.type, timeout, stop_signal)
        rank = int(os.environ["RANK"])
        require_agreement(members)
        if size > node_size and stop_signal is not None and stop_signal.on_lost_rank is not None:
            watchdog = Watchdog(stop_signal.on_lost_rank, SECONDS_TO_NOTICE_A_LOSS)
            if rank == 0:
                watchdog.serve(store, size)
            else:
                watchdog.connect(store, os.environ["MASTER_ADDR"])
            stack.callback(watchdog.close)
        routes = [Route(*member.route) for member in members]
        if several_hosts := any(route.leaves_host for route in routes):
            choose_gloo_interface(routes, rank)
    # Offloaded gradients are CPU tensors, so a CUDA job needs gloo too.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    connect = partial(dist.init_process_group, backend, store=store, rank=rank, world_size=size, timeout=timeout)
    # All ranks are here, so connecting is quick. On an interface that leads nowhere gloo would wait several timeouts.
    connecting, seconds = Background(connect), SECONDS_TO_CONNECT + size / 10
    connecting.join(seconds if several_hosts else None)
    if connecting.is_alive():
        raise dist.DistNetworkError(f"gloo had not reached all ranks after {seconds:.0f} seconds")
    connecting.result()
    stack.callback(dist.destroy_process_group)
    return device


def device_in_callers_group(wanted: str, size: int) -> torch.device:
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    device = choose_device(wanted, int(os.environ.get("LOCAL_RANK", current)))
    backends = dist.get_backend_config()
    if size > 1 and (f"{device.type}:" not in backends or (device.type == "cuda" and "cuda:gloo" in backends)):
        raise UserError(
            f"the process group has the backends {backends}, which cannot train on {device.type}. "
            'Make it with "cpu:gloo,cuda:nccl", or leave that to arcring.'
        )
    return device


@dataclass(frozen=True)
class Member:
    """What each rank tells the others."""

    host: str
    route: tuple[str, str]
    """The rank's route to the rendezvous."""
    gloo_interface: str | None
    device: str
    failure: str | None


def meet(
    device: str, timeout: timedelta, stop_signal: StopSignal | None, failure: str | None = None
) -> tuple[dist.Store, list[Member]]:
    """Wait for all ranks. Returns a store that no earlier attempt has used, and the ranks' descriptions."""
    size = int(os.environ["WORLD_SIZE"])
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise UserError(f"WORLD_SIZE is {size}, but {missing[0]} is not set. Use torchrun, or unset WORLD_SIZE.")
    host = os.environ["MASTER_ADDR"]
    store = _connect(host, int(os.environ["MASTER_PORT"]), timeout)
    member = Member(socket.gethostname(), route_to(host), os.environ.get("GLOO_SOCKET_IFNAME"), device, failure)
    attempt = _wait_for_ranks(dist.PrefixStore("arcring", store), member, size, timeout, stop_signal)
    entries = store.multi_get([f"arcring/member/{attempt}/{rank}" for rank in range(size)])
    # The store lives on rank 0's node, so rank 0 must not exit with an error before the others have read its cause.
    store.set(f"arcring/read/{attempt}/{os.environ['RANK']}", "")
    if os.environ["RANK"] == "0":
        store.wait([f"arcring/read/{attempt}/{rank}" for rank in range(size)], timedelta(seconds=SECONDS_TO_REPORT))
    return dist.PrefixStore(attempt, store), [Member(**json.loads(entry)) for entry in entries]


def require_agreement(members: list[Member]) -> None:
    """Raise the same error on every rank, if they cannot form one job."""
    several_hosts = any(Route(*member.route).leaves_host for member in members)
    for rank, member in enumerate(members):
        if member.failure is not None:
            raise UserError(f"rank {rank} on {member.host} could not start: {member.failure}")
        if several_hosts and member.gloo_interface == "lo":
            raise UserError(
                f"GLOO_SOCKET_IFNAME is lo on {member.host}, which other nodes cannot reach. "
                "Unset it, or name the network interface that leads to them."
            )
    hosts = {member.device: member.host for member in members}
    if len(hosts) > 1:
        raise UserError(
            f"torch can use a GPU on {hosts['cuda']}, but none on {hosts['cpu']}. "
            "Run with --device cuda to see why, or with --device cpu."
        )


def report_failure(message: str) -> None:
    """Tell the other ranks that this one cannot start. They would otherwise wait for it until --timeout."""
    with suppress(ArcringError, RuntimeError):
        meet("", timedelta(seconds=SECONDS_TO_REPORT), None, message)


def has_tried_to_meet() -> bool:
    return _connect.cache_info().misses > 0


@functools.cache
def _connect(host: str, port: int, timeout: timedelta) -> dist.Store:
    """The store is kept for the next job, in which a rank could otherwise reach one that rank 0 is about to close."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun's store is up, so retrying is no use.
        try:
            socket.create_connection((host, port), SECONDS_TO_REACH_TORCHRUN).close()
        except OSError as error:
            where = ", which is loopback here" if is_loopback(route_to(host).source) else ""
            raise ArcringError(
                f"the ranks never connected: {socket.gethostname()} cannot reach port {port} of {host}{where} "
                f"({error.strerror or error}). Give torchrun a --master-addr or --local-addr that all nodes can reach, "
                "or use launch/multinode.sh."
            ) from None
    return next(dist.rendezvous("env://", timeout=timeout))[0]


def _wait_for_ranks(
    store: dist.Store, member: Member, size: int, timeout: timedelta, stop_signal: StopSignal | None
) -> str:
    """Returns a name for this attempt, on which all ranks agree.

    After an elastic restart the launcher's store still holds the addresses of the attempt before, and nodes count
    restarts differently. So each rank posts a random name, and rank 0 answers each with its own.
    """
    rank, name, attempt = int(os.environ["RANK"]), uuid.uuid4().hex, None
    answered: set[str] = set()
    store.append("callers", f"{name} ")  # type: ignore[attr-defined]  # torch's stubs lack it.
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        # This is read before the count below. Once that is complete, new callers may belong to the next job.
        callers = set(store.get("callers").decode().split()) if rank == 0 else set()
        if attempt is None and store.check([f"answer/{name}"]):
            attempt = store.get(f"answer/{name}").decode()
            store.set(f"member/{attempt}/{rank}", json.dumps(asdict(member)))
            store.add(f"present/{attempt}", 1)
        if attempt is not None and store.add(f"present/{attempt}", 0) == size:
            return attempt
        for caller in callers - answered:
            store.set(f"answer/{caller}", name)
        answered |= callers
        signalled = stop_signal is not None and stop_signal.signalled
        if signalled:
            deadline = min(deadline, time.monotonic() + SECONDS_FOR_LATE_RANKS)
        if time.monotonic() > deadline:
            absent = [each for each in range(size) if not store.check([f"member/{attempt}/{each}"])]
            raise ArcringError(
                f"the ranks never connected: rank {absent[0] if absent else 0} of {size} did not start "
                f"{'before a signal came' if signalled else 'within --timeout'}. Nothing was lost; see its node's log."
            )
        time.sleep(0.02)
