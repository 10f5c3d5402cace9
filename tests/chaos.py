"""Kill a run again and again at random moments, and compare it bit for bit with one that was left alone.

python -m tests.chaos --kills 100
"""

import argparse
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.runs.jobs import Job, assert_same_run, ending, saved_steps, tiny_flags, wait_until, wrap

# Where several are under way, a kill counts for the first.
PLACES = {
    "save": "arcring.checkpoint.writing:Saver._run",
    "evaluation": "arcring.training.evaluation:Evaluator.measure",
    "update": "arcring.training.run:Run.update",
    "micro-batch": "arcring.training.run:Run.accumulate",
}
START, ELSEWHERE = "start-up", "elsewhere"
FLAGS = """--dropout 0.1 --optimizer normuon --ema-decay 0.9 --task-embedding --lr-schedule cosine --batch-size 2
--grad-accum 2 --save-freq 0 --save-every-steps 2 --keep-last 2 --keep-best loss --eval-freq 1 --test-epochs 1"""
RANKS = 2
STEPS_IN_RESERVE = 6


@dataclass
class Watcher:
    """A hook that follows where a rank is. Given an `aim`, it strikes `delay` seconds after that place is entered."""

    folder: Path
    rank: int = 0
    aim: str | None = None
    delay: float = 0.0
    number: int = signal.SIGKILL
    everyone: bool = False

    def __call__(self, rank):
        (self.folder / f"pid{rank}").write_text(str(os.getpid()))
        if rank != self.rank:
            return
        wait_until(lambda: len([path for path in self.folder.glob("pid*") if path.read_text()]) == RANKS, "the ranks")
        self.inside = {}
        for place, target in PLACES.items():
            wrap(target, partial(self.visit, place))
        wrap("arcring.training.job:run_job", self.start)
        wrap("arcring.training.job:train", self.started)

    def start(self, original, *args):
        self.enter(START)
        return original(*args)

    def started(self, original, *args):
        self.leave(START)
        return original(*args)

    def visit(self, place, original, *args):
        self.enter(place)
        try:
            return original(*args)
        finally:
            self.leave(place)

    def enter(self, place):
        self.inside[place] = time.monotonic()
        if place == self.aim:
            self.aim = None
            threading.Timer(self.delay, self.strike).start()

    def leave(self, place):
        with (self.folder / f"{place}.seconds").open("a") as file:
            print(time.monotonic() - self.inside.pop(place), file=file)

    def strike(self):
        others = {int(path.read_text()) for path in self.folder.glob("pid*")} - {os.getpid()} if self.everyone else ()
        with (self.folder / "struck").open("wb", buffering=0) as file:
            file.write(next((place for place in (*PLACES, START) if place in self.inside), ELSEWHERE).encode())
            for pid in (*others, os.getpid()):
                os.kill(pid, self.number)


def run_watched(flags, folder, **plan):
    notes = Path(tempfile.mkdtemp(dir=folder))
    with Job(flags, RANKS, [Watcher(notes, **plan)]) as job:
        job.wait()
    assert "Traceback" not in job.err and "damaged" not in job.err and 2 not in job.statuses, job.err
    return job, notes


def chaos(folder, kills, seed, say=lambda text: None):
    """Returns the count of kills by place, signal and victims."""
    draws, counts = random.Random(seed), Counter()
    total = kills + STEPS_IN_RESERVE + 2
    flags = [*tiny_flags(folder), *FLAGS.split(), "--steps", total, "--out-dir"]
    unbroken, run = folder / "unbroken", folder / "killed"
    _, notes = run_watched([*flags, unbroken], folder)
    assert ending(unbroken) == ("finished", total)
    seconds = {path.stem: statistics.median(map(float, path.read_text().split())) for path in notes.glob("*.seconds")}
    safe, aims = 0, []
    for kill in range(1, kills + 1):
        aims = aims or draws.sample([*PLACES, START, "save", "evaluation"], len(PLACES) + 3)
        aim, number = aims.pop(), draws.choice([signal.SIGKILL, signal.SIGTERM])
        if safe > total - STEPS_IN_RESERVE:  # The run must outlast the kills.
            aim, number = START, signal.SIGKILL
        plan = {"rank": draws.randrange(RANKS), "everyone": draws.random() < 0.5, "number": number}
        job, notes = run_watched([*flags, run], folder, aim=aim, delay=draws.random() * seconds[aim], **plan)
        place, before, safe = (notes / "struck").read_text(), safe, max(saved_steps(run), default=0)
        assert safe >= before, f"the checkpoint of step {before} was lost"
        if number == signal.SIGTERM:
            assert job.statuses == [0] * RANKS, job.err
            assert ending(run) in (("preempted", safe), ("finished", total)), "a step was lost"
        counts[place, number.name, "all ranks" if plan["everyone"] else "one rank"] += 1
        say(f"kill {kill}: {number.name} in {place}; step {safe} of {total} is saved")
    run_watched([*flags, run], folder)
    assert_same_run(run, unbroken)
    assert (run / "best/manifest.json").exists() and not [*run.glob(".*.tmp"), *run.glob(".lock*")]
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts = chaos(Path(folder), options.kills, options.seed, partial(print, flush=True))
    columns = [(name, victims) for name in ("SIGKILL", "SIGTERM") for victims in ("one rank", "all ranks")]
    print(" " * 12 + "".join(f"{', '.join(column):>20}" for column in columns))
    for place in (START, *PLACES, ELSEWHERE):
        print(f"{place:<12}" + "".join(f"{counts[place, *column]:>20}" for column in columns))
    print(f"After {counts.total()} kills, weights, optimizer state, logs and answers equal the unbroken run's.")


if __name__ == "__main__":
    main()
