"""What only the real torchrun can show."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

from torch.distributed.run import parse_args

from arcring.config.request import Request
from arcring.config.settings import Settings, flag
from arcring.config.values import flatten
from tests.launch.commands import ENV, ROOT, children, free_port, is_running, last_step, started
from tests.runs.jobs import PATIENCE, ending, events, saved_steps, steps, tiny_flags, wait_until


def torchrun(ranks, *flags):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return ["torchrun", "--nproc-per-node", str(ranks), *address, "-m", "arcring.train", *flags]


def test_every_flag_passes_through_torchruns_parser_and_is_read_as_named():
    defaults = flatten(Settings())
    for spell in (flag, lambda name: f"--{name}"):
        for switched_on in (True, False):
            words = []
            for name, value in defaults.items():
                if isinstance(value, bool):
                    words.append(spell(name if switched_on else f"no_{name}"))
                else:
                    words += [spell(name), *(value if isinstance(value, tuple) else [str(value)])]
            passed = parse_args(["--nproc-per-node", "2", "-m", "arcring.train", *words]).training_script_args
            assert passed == words
            switches = {name: switched_on for name, value in defaults.items() if isinstance(value, bool)}
            assert Request.parse(passed).flags == defaults | switches


def test_a_mistake_under_torchrun_is_one_message_and_no_traceback_of_ours():
    result = subprocess.run(torchrun(3, "--lr", "-1"), env=ENV, capture_output=True, text=True, timeout=PATIENCE)
    assert result.stderr.count("arcring: error: --lr is -1.0") == 1 and "exitcode: 2" in result.stderr
    assert f'File "{ROOT / "arcring"}' not in result.stderr


def test_the_time_limit_counts_from_the_start_of_torchrun(tmp_path):
    worker = [sys.executable, "-c", "from arcring.runtime.stopping import StopSignal; print(StopSignal().elapsed)"]
    for name, counts in [("torchrun", True), ("notebook", False)]:
        (tmp_path / name).write_text('sleep 1; "$@"; exit')
        assert (float(subprocess.check_output(["bash", tmp_path / name, *worker])) > 0.9) == counts


def test_workers_die_with_torchrun(tmp_path):
    run = tmp_path / "run"
    with started(torchrun(1, *tiny_flags(tmp_path), "--out-dir", run), tmp_path / "log") as launcher:
        wait_until(lambda: last_step(run) or launcher.poll() is not None, "a step")
        (worker,) = children(launcher.pid)
        launcher.kill()
        try:
            wait_until(lambda: not is_running(worker), "the worker's end")
        finally:
            if is_running(worker):
                os.kill(worker, signal.SIGKILL)


def test_two_nodes_restart_after_a_kill_and_both_stop_when_one_is_preempted(tmp_path):
    run = tmp_path / "run"
    command = [ROOT / "launch/multinode.sh", run, *tiny_flags(tmp_path), "--ring-size", 2]
    env = {"NNODES": 2, "N_PROC": 1, "MASTER_ADDR": "127.0.0.1", "NODE_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        nodes = [stack.enter_context(started(command, tmp_path / f"log{n}", NODE_RANK=n, **env)) for n in range(2)]

        def wait_for(condition, what):
            wait_until(lambda: condition() or any(node.poll() is not None for node in nodes), what)
            assert condition(), (tmp_path / "log0").read_text() + (tmp_path / "log1").read_text()

        wait_for((run / "latest").is_symlink, "a save")
        (agent,) = children(nodes[1].pid)
        os.kill(*children(agent), signal.SIGKILL)
        wait_for(lambda: "resume" in events(run), "the restart")
        reached = last_step(run)
        wait_for(lambda: last_step(run) > reached, "more steps")
        nodes[0].send_signal(signal.SIGUSR1)
        assert [node.wait(PATIENCE) for node in nodes] == [75, 75]
    state, step = ending(run)
    assert state == "preempted" and saved_steps(run)[-1] == step and steps(run) == list(range(1, step + 1))
