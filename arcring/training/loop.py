"""The training loop. It says when things happen; `Run` says how."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from arcring.runtime.stopping import Reason, Stopped
from arcring.training.run import Run

logger = logging.getLogger(__name__)

SECONDS_FOR_LAST_SAVE = 20.0


def train(run: Run) -> Reason:
    """Train to the end or until the ranks agree to stop, and say which. Either way the last state is saved."""
    reason = Reason.NONE
    try:
        run.do_what_is_due()  # A resumed run may have been stopped in an evaluation.
        spans = run.schedule.spans(run.position.step_start, run.position.cursor)
        with run.reporter.bar, run.trainer.batches(run.sampler, spans) as batches, _profiler(run) as profiler:
            while run.position.step < run.total_steps:
                run.heed_requests()
                with run.trainer.timer("data"):
                    span, micro = next(batches)
                run.accumulate(span, micro)
                if span.ends_step:
                    run.update(span)
                    run.do_what_is_due()
                if profiler is not None:
                    profiler.step()
    except Stopped as stop:
        reason = stop.reason
    except Exception:
        run.saver.let_finish(SECONDS_FOR_LAST_SAVE)  # An evaluation starts just after a save, and may fail at once.
        raise
    run.save()
    run.saver.close()
    return reason


@contextmanager
def _profiler(run: Run) -> Iterator[torch.profiler.profile | None]:
    """Under --profile, a trace of this launch's second to fourth micro-batch."""
    if not run.settings.launch.profile:
        yield None
        return
    path = run.run_dir / "profile" / f"rank{run.world.rank}.json"
    path.parent.mkdir(exist_ok=True)

    def write(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(path))
        logger.info("wrote the profiler's trace to %s", path)

    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
        yield profiler
