"""Launch `arcring.train` on forked ranks that meet as they do under torchrun, and read what a run leaves behind."""

import json
import os
import pkgutil
import random
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from arcring.checkpoint import open_checkpoint
from arcring.runtime import stopping
from arcring.telemetry.records import read_records
from arcring.train import main
from tests.ranks import CONTEXT

CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "tests.runs.preload"]
)

PATIENCE = 240
TASKS = 10
STEADY = ("kind", "step", "epoch", "name", "loss", "grad_norm", "lr", "top1", "top2", "target_tokens", "solved")
STEADY += ("examples", "tokens", "skipped", "log_z_mean", "log_z_max", "score", "ceiling")


def write_tasks(folder, count, seed):
    """Tasks that mirror a small grid."""
    draws = random.Random(seed)

    def pair():
        height, width = draws.randint(2, 4), draws.randint(2, 4)
        grid = [[draws.randrange(10) for _ in range(width)] for _ in range(height)]
        return {"input": grid, "output": [row[::-1] for row in grid]}

    folder.mkdir(parents=True)
    for number in range(count):
        task = {"train": [pair() for _ in range(draws.randint(2, 3))], "test": [pair()]}
        (folder / f"{seed}-{number}.json").write_text(json.dumps(task))
    return folder


def tiny_flags(folder):
    """Write data under `folder`, and give the flags of a run on it with three steps an epoch and no cadences."""
    train, held_out = write_tasks(folder / "train", TASKS, 0), write_tasks(folder / "eval", 3, 1)
    flags = "--config tiny --max-side 4 --batch-size 4 --threads 1 --device cpu --eval-freq 0 --test-epochs 0"
    return [*flags.split(), "--train-data", str(train), "--eval-data", str(held_out)]


@dataclass
class Before:
    """A hook that runs `action(*arguments)` on one rank, before the `call`-th call of `target` (`module:name`)."""

    target: str
    call: int
    action: object
    arguments: tuple = ()
    rank: int = 0

    def __call__(self, rank):
        if rank != self.rank:
            return
        calls = 0

        def counted(original, *args, **kwargs):
            nonlocal calls
            calls += 1
            if calls == self.call:
                self.action(*self.arguments)
            return original(*args, **kwargs)

        wrap(self.target, counted)


def wrap(target, wrapper):
    """Replace `module:name` or `module:Class.name` by `wrapper`, which gets the original as its first argument."""
    owner, name = target.rsplit("." if "." in target.partition(":")[2] else ":", 1)
    owner = pkgutil.resolve_name(owner)
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


MICRO_BATCH = "arcring.training.run:Run.accumulate"


def signal_in(micro_batch, number=signal.SIGTERM, rank=0):
    return Before(MICRO_BATCH, micro_batch, signal.raise_signal, (number,), rank)


def allow_no_time_to_finish(_rank):
    stopping.SECONDS_TO_FINISH = 0


def free_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


class Job:
    """Running ranks. Each first calls every hook with its rank. Leaving the `with` block kills what is left."""

    def __init__(self, flags, ranks=1, hooks=(), env=None, store=None, absent=()):
        self._folder = tempfile.TemporaryDirectory()
        self._store = store or (free_store() if ranks > 1 else None)
        env = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GLOO_SOCKET_IFNAME": "lo"} | (env or {})
        flags = ["--threads", "1", *map(str, flags)]
        if self._store:
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self._store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
        self.ranks = [
            CONTEXT.Process(target=_rank_main, args=(flags, rank, env, hooks, self._folder.name))
            for rank in range(ranks)
            if rank not in absent
        ]
        for process in self.ranks:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.ranks:
            process.kill()
            process.join()
        self.out, self.err = self.read("out"), self.read("err")
        self._folder.cleanup()

    def read(self, stream):
        path = Path(self._folder.name, stream)
        return path.read_text() if path.exists() else ""

    def wait(self):
        """As torchrun does, send the rest SIGTERM once a rank has failed."""
        deadline, told = time.monotonic() + PATIENCE, False
        while running := [process for process in self.ranks if process.is_alive()]:
            if not told and any(process.exitcode for process in self.ranks):
                told = True
                for process in running:
                    process.terminate()
            assert wait([each.sentinel for each in running], deadline - time.monotonic()), self.read("err")
        self.statuses = [process.exitcode for process in self.ranks]
        return self


def _rank_main(flags, rank, env, hooks, folder):
    for name in ("CHECKPOINT_ARTIFACT_PATH", "LOSSY_ARTIFACT_PATH"):
        os.environ.pop(name, None)
    os.environ.update({name: str(value) for name, value in env.items()}, RANK=str(rank), LOCAL_RANK=str(rank))
    os.chdir(folder)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for hook in hooks:
        hook(rank)
    main(flags)
    sys.stdout.flush()
    os._exit(0)


def launch(*flags, ranks=1, hooks=(), status=0, **options):
    """Run a job to its end, and check that every rank exits with `status`, unless that is None."""
    with Job(flags, ranks, hooks, **options) as job:
        job.wait()
    assert status is None or set(job.statuses) == {status}, f"{job.statuses}\n{job.out}\n{job.err}"
    assert "Traceback" not in job.err, job.err
    return job


def refused(*flags, **options):
    """The one message of a job that must end as a mistake of the user's."""
    (message,) = launch(*flags, status=2, **options).err.splitlines()
    assert message.startswith("arcring: error: ")
    return message


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def read_json(path):
    return json.loads(path.read_text())


def ending(run):
    status = read_json(run / "status.json")
    return status["state"], status["step"]


def events(run):
    return [line["event"] for line in read_records(run / "events.jsonl")]


def lines(run, kind=None):
    """The lines of metrics.jsonl, without what depends on the clock or the machine."""
    records = [line for line in read_records(run / "metrics.jsonl") if kind in (None, line["kind"])]
    return [{name: line[name] for name in STEADY if name in line} for line in records]


def steps(run, kind="train"):
    return [line["step"] for line in lines(run, kind)]


def saved_steps(run):
    return sorted(read_json(path)["step"] for path in run.glob("AtomicDirectory_checkpoint_*/manifest.json"))


def tensors(path, prefix=""):
    return open_checkpoint(path).read(prefix)


def assert_same_tensors(ours, theirs):
    assert ours and ours.keys() == theirs.keys()
    for name in ours:
        assert torch.equal(*(torch.atleast_1d(each[name]).view(torch.uint8) for each in (ours, theirs))), name


def assert_same_run(run, unbroken):
    """Weights, averaged weights, optimizer state, logged metrics and answers are equal bit for bit."""
    assert ending(run) == ending(unbroken)
    assert lines(run) == lines(unbroken)
    assert_same_tensors(tensors(run), tensors(unbroken))
    for path in unbroken.glob("results/*/submission.json"):
        assert (run / path.relative_to(unbroken)).read_bytes() == path.read_bytes()


def contents(folder):
    """Every file's bytes and every link's target."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return {
        str(path.relative_to(folder)): path.readlink() if path.is_symlink() else path.read_bytes() for path in paths
    }
