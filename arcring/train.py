"""Train, resume or evaluate a run.

torchrun --nproc-per-node 8 -m arcring.train                 # again, and it resumes
torchrun --nproc-per-node 8 -m arcring.train --eval-only
python -m arcring.train --config demo
"""

import logging
import sys
from collections.abc import Sequence
from functools import partial

from arcring.runtime.program import is_main_process, run_program
from arcring.runtime.stopping import StopSignal


def main(argv: Sequence[str] | None = None) -> None:
    run_program(partial(_run, sys.argv[1:] if argv is None else argv))


def _run(argv: Sequence[str], stop_signal: StopSignal) -> None:
    # Imported here, since signals must be caught before the seconds that importing takes.
    from arcring.config.request import Request
    from arcring.telemetry.console import configure_logging, phase

    configure_logging(is_main_process())
    request = Request.parse(argv, quiet=not is_main_process())
    if request.launch.json:  # Standard output holds the JSON alone.
        logging.getLogger("arcring").setLevel(max(logging.WARNING, logging.getLogger("arcring").level))
    with phase("import torch"):
        from arcring.training.job import run_job
    run_job(request, stop_signal)


if __name__ == "__main__":
    main()
