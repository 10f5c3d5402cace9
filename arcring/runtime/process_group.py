"""Making the default process group, or checking the one that the caller has made."""

import os
from contextlib import ExitStack
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from arcring.errors import UserError
from arcring.runtime.background import Background
from arcring.runtime.device import choose_device
from arcring.runtime.network import Route, choose_gloo_interface, require_interfaces
from arcring.runtime.rendezvous import meet, report_failure, require_agreement
from arcring.runtime.stopping import StopSignal
from arcring.runtime.watchdog import Watchdog

SECONDS_TO_CONNECT = 30.0
SECONDS_TO_NOTICE_A_LOSS = 20.0
"""How long a rank gets to fail by itself, with its own message, once another node is lost."""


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
    if several_hosts:
        # All ranks are here, so this is quick. On an interface that leads nowhere gloo would wait several timeouts.
        connecting, seconds = Background(connect), SECONDS_TO_CONNECT + size / 10
        connecting.join(seconds)
        if connecting.is_alive():
            raise dist.DistNetworkError(f"gloo had not reached all ranks after {seconds:.0f} seconds")
        connecting.result()
    else:
        connect()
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
