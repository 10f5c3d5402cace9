"""Jobs on two real network stacks. The slow ones mostly wait, so they run side by side."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.launch.commands import ROOT, last_step
from tests.launch.hosts import ADDRESSES, two_hosts
from tests.runs.jobs import PATIENCE, ending, events, launch, lines, steps, tiny_flags, wait_until

MINUTE = 60


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return [*tiny_flags(tmp_path_factory.mktemp("data")), "--dropout", 0, "--save-every-steps", 2, "--steps", 100_000]


def multinode(hosts, flags, master="node0"):
    command = [ROOT / "launch/multinode.sh", hosts.folder / "run", *flags]
    return [hosts.start(node, command, NNODES=2, N_PROC=1, NODE_RANK=node, MASTER_ADDR=master) for node in (0, 1)]


def torchrun(hosts, node, flags, **env):
    place = ["--nnodes", 2, "--node-rank", node, "--master-addr", ADDRESSES[0], "--master-port", 29500]
    return hosts.start(
        node, ["torchrun", *place, "-m", "arcring.train", "--out-dir", hosts.folder / "run", *flags], **env
    )


def rank_by_hand(hosts, node, flags, **env):
    """With no launcher. Node 0 reaches the rendezvous over loopback."""
    command = [sys.executable, "-m", "arcring.train", *flags, "--out-dir", hosts.folder / "run"]
    return hosts.start(node, command, RANK=node, WORLD_SIZE=2, MASTER_ADDR="node0", MASTER_PORT=29500, **env)


def wait_for(hosts, nodes, condition, what):
    wait_until(lambda: condition() or any(node.poll() is not None for node in nodes), what)
    assert condition(), hosts.logs()


def wait_for_training(hosts, nodes):
    wait_for(hosts, nodes, lambda: last_step(hosts.folder / "run") >= 6, "some steps")


def statuses_within_a_minute(hosts, nodes):
    deadline = time.monotonic() + MINUTE
    wait_until(lambda: all(node.poll() is not None for node in nodes) or time.monotonic() > deadline, "the end")
    statuses = [node.poll() for node in nodes]
    assert None not in statuses, hosts.logs()
    return statuses


def a_cut_of_25_seconds_costs_only_a_restart(hosts, flags):
    """Then node 1 is preempted, for which torchrun alone would keep node 0 waiting for five minutes."""
    run, nodes = hosts.folder / "run", multinode(hosts, [*flags, "--timeout", 20])
    wait_for_training(hosts, nodes)
    hosts.cut()
    time.sleep(25)
    reached = last_step(run)
    hosts.mend()
    wait_for(hosts, nodes, lambda: "resume" in events(run) and last_step(run) > reached + 2, "more steps")
    nodes[1].terminate()
    assert statuses_within_a_minute(hosts, nodes) == [75, 75]
    state, step = ending(run)
    assert state == "preempted" and steps(run) == list(range(1, step + 1))


def a_node_that_vanishes_ends_the_other(hosts, flags):
    nodes = multinode(hosts, flags, master=ADDRESSES[0])
    wait_for_training(hosts, nodes)
    hosts.cut()
    os.killpg(nodes[1].pid, signal.SIGKILL)
    assert statuses_within_a_minute(hosts, nodes)[0] == 1
    assert f"{ADDRESSES[1]} has not answered" in hosts.log(0)


def a_link_that_stays_cut_ends_both_nodes_of_plain_torchrun(hosts, flags):
    nodes = [torchrun(hosts, node, flags) for node in (0, 1)]
    wait_for_training(hosts, nodes)
    hosts.cut()
    assert statuses_within_a_minute(hosts, nodes) == [1, 1]
    assert all(f"lost another rank: {ADDRESSES[1 - node]} has not answered" in hosts.log(node) for node in (0, 1))


def an_interface_that_leads_nowhere_is_named(hosts, flags):
    nodes = [rank_by_hand(hosts, node, flags, GLOO_SOCKET_IFNAME=hosts.add_dead_end(node)) for node in (0, 1)]
    wait_until(lambda: any(node.poll() is not None for node in nodes), "the first end")
    assert statuses_within_a_minute(hosts, nodes) == [1, 1]
    for log in map(hosts.log, (0, 1)):
        assert "never connected" in log and "GLOO_SOCKET_IFNAME (here dead0)" in log


SLOW = [
    a_cut_of_25_seconds_costs_only_a_restart,
    a_node_that_vanishes_ends_the_other,
    a_link_that_stays_cut_ends_both_nodes_of_plain_torchrun,
    an_interface_that_leads_nowhere_is_named,
]


@pytest.fixture(scope="module")
def outcomes(flags, tmp_path_factory):
    """Each slow case starts when the one before has begun to train. Other tests run while they wait."""

    def play(case, folder):
        with two_hosts(folder) as hosts:
            case(hosts, flags)
        return folder / "run"

    found = {}
    with ThreadPoolExecutor(len(SLOW)) as pool:
        for case in SLOW:
            folder = tmp_path_factory.mktemp("hosts")
            found[case] = outcome = pool.submit(play, case, folder)
            wait_until(lambda: case is SLOW[-1] or outcome.done() or last_step(folder / "run"), "a step")  # noqa: B023
        yield found


@pytest.mark.usefixtures("outcomes")
def test_a_mistake_on_one_node_is_reported_on_the_other(flags, tmp_path):
    with two_hosts(tmp_path) as hosts:
        nodes = [torchrun(hosts, 0, flags), torchrun(hosts, 1, [*flags, "--config", "absent.toml"])]
        nodes[1].wait(PATIENCE)
        assert statuses_within_a_minute(hosts, nodes) == [1, 1]
        assert "rank 1 on node1 could not start: --config absent.toml" in hosts.log(0), hosts.logs()


def test_ranks_connect_by_the_route_to_the_rendezvous_and_loopback_is_refused(flags, tmp_path):
    with two_hosts(tmp_path) as hosts:
        nodes = [rank_by_hand(hosts, 0, flags), rank_by_hand(hosts, 1, flags, GLOO_SOCKET_IFNAME="lo")]
        assert [node.wait(PATIENCE) for node in nodes] == [2, 2], hosts.logs()
        assert "GLOO_SOCKET_IFNAME is lo on node1" in hosts.log(0)
        nodes = [rank_by_hand(hosts, node, [*flags, "--steps", 2]) for node in (0, 1)]
        assert [node.wait(PATIENCE) for node in nodes] == [0, 0], hosts.logs()


@pytest.mark.parametrize("case", SLOW, ids=lambda case: case.__name__)
def test_on_two_hosts(outcomes, case):
    outcomes[case].result()


def test_the_losses_of_two_hosts_equal_one_ranks(outcomes, flags, tmp_path):
    """Also across the restart, with host names that resolve to loopback."""
    theirs = [line["loss"] for line in lines(outcomes[SLOW[0]].result(), "train")][:30]
    launch(*flags, "--steps", len(theirs), "--out-dir", tmp_path)
    assert len(theirs) > 8 and theirs == pytest.approx([line["loss"] for line in lines(tmp_path, "train")], rel=1e-4)
