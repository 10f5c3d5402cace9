"""Running arcring's commands for a check, with a deadline and a log."""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arcring.telemetry.records import METRICS_FILE, Record, read_records

TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1"  # Offline, the host's name may not resolve.
SMALL_DATA = "--train-data arc1:train@max_side=10 --eval-data arc1:eval@max_side=10 --max-side 10"
TINY = f"--config tiny {SMALL_DATA}"


class Failed(Exception):
    """Why a check failed, in one line."""


@dataclass
class Machine:
    device: str
    ranks: int
    folder: Path
    name: str = "cpu"
    deadline: float = math.inf
    log: Path = Path()

    def python(self, *arguments: str, watch: Callable[[], None] = lambda: None) -> str:
        """The last line of a program's output. All of it goes to the check's log. `watch` is called while it runs."""
        seconds = self.deadline - time.monotonic()
        if seconds <= 0:
            raise Failed("no time was left")
        # Files, since a pipe stays open for as long as any grandchild lives. A killed torchrun's ranks die with it.
        with self.log.open("a") as log, tempfile.TemporaryFile("w+") as output:
            print("python", *arguments, file=log, flush=True)
            process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=log)
            try:
                while (status := process.poll()) is None and time.monotonic() < self.deadline:
                    watch()
                    time.sleep(0.05)
            finally:
                process.kill()
                process.wait()
            output.seek(0)
            log.write(text := output.read())
        if status is None:
            raise Failed(f"timed out after {seconds:.0f} s")
        if status:
            lines = self.log.read_text(errors="replace").splitlines()
            causes = [line for line in lines if "error: " in line.lower() and "ChildFailedError" not in line]
            raise Failed(f"exit status {status}: {(causes or lines)[0 if causes else -1].strip()}")
        return text.strip().rpartition("\n")[2]

    def arcring(
        self, words: str, *more: str, ranks: int | None = None, watch: Callable[[], None] = lambda: None
    ) -> str:
        ranks = ranks or self.ranks
        launcher = [*TORCHRUN.split(), f"--nproc-per-node={ranks}"] if ranks > 1 else []
        return self.python(*launcher, "-m", "arcring", *words.split(), *more, "--device", self.device, watch=watch)

    def bench(self, words: str, on_gpu: str) -> dict[str, dict[str, Any]]:
        """A benchmark's results by name. `on_gpu` sets its size, except in a rehearsal."""
        size = on_gpu if self.device == "cuda" else f"{TINY} --repeats 1"
        report = json.loads(self.arcring(f"bench {words} --ranks 1 --json {size}", ranks=1))
        return {result["name"]: result for result in report["figures"]}

    def require_speed(self, details: str, value: float, target: float | None) -> str:
        """The targets were set for an H100. Elsewhere the speed is only reported."""
        if "H100" in self.name and target is not None and not value >= target:
            raise Failed(f"{details}; the target is {target}")
        return details


def logged(run: Path, kind: str) -> list[Record]:
    path = run / METRICS_FILE
    return [record for record in (read_records(path) if path.exists() else []) if record["kind"] == kind]
