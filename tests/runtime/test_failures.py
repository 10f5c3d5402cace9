"""The messages for errors of gloo and NCCL. NCCL's are written as torch formats them."""

import pytest
import torch.distributed as dist

from arcring.errors import ArcringError, UserError
from arcring.runtime import network
from arcring.runtime.failures import explain, first_contact
from arcring.runtime.rendezvous import Member, require_agreement

NO_ROUTE = "socketStartConnect: Connect to 172.17.0.1<4242> failed : No route to host"
NO_SEGMENT = "Error while creating shared memory segment /dev/shm/nccl-a1B2c3 (size 9637888)"


def nccl_error(cause):
    return dist.DistBackendError(
        "NCCL error in: NCCLUtils.cpp:77, unhandled system error (run with NCCL_DEBUG=INFO for details)\n"
        f"ncclSystemError: System call (e.g. socket, malloc) or external library call failed.\nLast error:\n{cause}\n"
        "Exception raised from create at NCCLUtils.cpp:77 (most recent call first):\nframe #0: c10::Error"
    )


def at_first_contact(error):
    with pytest.raises(ArcringError) as raised, first_contact():
        raise error
    return str(raised.value)


def test_a_job_that_never_connected_is_told_from_one_that_lost_a_rank():
    first, later = at_first_contact(nccl_error(NO_ROUTE)), str(explain(nccl_error(NO_ROUTE)))
    assert all(NO_ROUTE in message and "frame" not in message for message in (first, later))
    assert "never connected" in first and "NCCL_SOCKET_IFNAME" in first and "again" not in first
    assert "has died" in later and "again" in later
    assert "GLOO_SOCKET_IFNAME" in at_first_contact(RuntimeError("Gloo connectFullMesh failed with: refused"))


def test_a_small_dev_shm_is_named():
    for message in (at_first_contact(nccl_error(NO_SEGMENT)), str(explain(nccl_error(NO_SEGMENT)))):
        assert NO_SEGMENT in message and "--shm-size" in message


def test_a_fault_of_the_program_is_not_explained_away():
    assert explain(RuntimeError("shapes differ")) is None
    with pytest.raises(RuntimeError, match="shapes differ"), first_contact():
        raise RuntimeError("shapes differ")


@pytest.mark.parametrize(
    ("wanted", "fits"),
    [("eth", True), ("=eth", False), ("=ib0,eth0", True), ("^lo", True), ("^lo,eth", False), ("ib", False)],
)
def test_nccls_interface_is_read_by_its_rules(monkeypatch, wanted, fits):
    monkeypatch.setattr(network, "interfaces", lambda: ["lo", "eth0"])
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", wanted)
    network.require_interfaces(nccl=False)
    if fits:
        network.require_interfaces(nccl=True)
    else:
        with pytest.raises(UserError, match="are lo, eth0"):
            network.require_interfaces(nccl=True)


def test_a_gpu_on_only_some_nodes_is_refused():
    members = [Member(host, ("", ""), None, device, None) for host, device in [("good", "cuda"), ("old", "cpu")]]
    with pytest.raises(UserError, match="GPU on good, but none on old"):
        require_agreement(members)
