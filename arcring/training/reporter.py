"""A run's metrics, and their way to metrics.jsonl, the trackers and the screen. Only rank 0 writes."""

import logging
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from arcring import __version__
from arcring.checkpoint import Lease
from arcring.config.values import flatten
from arcring.data.batches import MicroBatch
from arcring.files import write_json
from arcring.models.family import family_of
from arcring.optim.metrics import Metrics
from arcring.runtime.device import compute_dtype
from arcring.telemetry.console import Progress, describe_duration
from arcring.telemetry.machine import matmul_peak, read_machine
from arcring.telemetry.records import AXES, MetricsLog, Record
from arcring.telemetry.trackers import Trackers
from arcring.training.schedule import UNKNOWN_STEPS, Timetable
from arcring.training.setup import Setup
from arcring.training.trainer import Trainer

logger = logging.getLogger(__name__)

CONFIG_FORMAT = 1
DAY_S = 24 * 3600


def introduce(setup: Setup, run_dir: Path) -> None:
    """Say what the run is, before the slow part of its start."""
    settings, per_epoch = setup.record.settings, setup.schedule.steps_per_epoch
    data = settings.data
    trained = [*data.train_data, *(["the scored tasks' demonstrations"] if data.train_on_eval_demos else [])]
    scored = [*data.eval_data, *(["the tasks of --holdout"] if data.holdout else [])]
    logger.info("data: training on %s; scoring %s", " and ".join(trained), " and ".join(scored) or "nothing")
    logger.info("model: %s (%s)", family_of(settings).describe(), setup.record.config or "no preset")
    logger.info("run folder: %s", run_dir.absolute())
    if setup.total_steps == UNKNOWN_STEPS:
        logger.info("length: %g minutes of training, %d steps an epoch", settings.training.train_minutes, per_epoch)
    else:
        logger.info("length: %s steps, %d an epoch", f"{setup.total_steps:,}", per_epoch)


class Reporter:
    def __init__(
        self, setup: Setup, run_dir: Path, trainer: Trainer, timetable: Timetable, lease: Lease | None
    ) -> None:
        self._position, self._trainer, self._timetable, self._lease = setup.position, trainer, timetable, lease
        self._total_steps = None if setup.total_steps == UNKNOWN_STEPS else setup.total_steps
        self._settings, world, step = setup.record.settings, trainer.world, setup.position.step
        self.bar = Progress(self._total_steps or 0, step, "train", "step")
        self._has_said_total = self._has_dropped = False
        self._last_elapsed = setup.position.elapsed_s
        self._flops, self._tokens = 0.0, 0
        self._update_metrics: dict[str, float] = {}
        self._log: MetricsLog | None = None
        if not world.is_main:
            return
        libraries = {name: version(name) for name in ("torch", "numpy", "arckit")}
        self._config_path = run_dir / "config.json"
        self._config = {
            "format": CONFIG_FORMAT,
            "run_id": setup.record.run_id,
            "preset": setup.record.config,
            "parameters": trainer.parameter_count,
            "settings": flatten(self._settings),
            "versions": {"arcring": __version__, "python": platform.python_version(), **libraries},
        }
        self._write_config()
        self._log = MetricsLog(run_dir, step)
        clock = {axis: getattr(setup.position, axis) for axis in AXES}
        self._trackers = Trackers(run_dir, self._settings.logging, self._config, clock)
        dtype = compute_dtype(self._settings.speed.precision, world.device)
        self._peak = world.size * matmul_peak(world.device, dtype)
        logger.info(
            "%s parameters in %s on %s; %d x %d ranks (data x ring)",
            *(f"{trainer.parameter_count:,}", str(dtype).removeprefix("torch."), world.device.type),
            *(trainer.topology.rings, trainer.topology.ring_size),
        )

    def _write_config(self) -> None:
        if self._trainer.world.is_main:
            self._check_lease()
            write_json(self._config_path, self._config | {"total_steps": self._total_steps})

    def set_total_steps(self, total_steps: int) -> None:
        """A run under --train-minutes calls this once it has measured its pace."""
        self._total_steps = total_steps
        self.bar.report(self._position.step, total_steps)
        self._write_config()

    def count_work(self, micro: MicroBatch) -> None:
        self._flops += self._trainer.family.flops(micro.lengths)
        self._tokens += sum(map(sum, micro.lengths))

    def _logs_this_step(self) -> bool:
        step = self._position.step
        return step % self._settings.logging.log_every_steps == 0 or step == self._total_steps

    @contextmanager
    def watching_update(self) -> Iterator[None]:
        """Collective. Under --optimizer-stats, measure how far the update in this block moves the weights."""
        self._update_metrics, optimizer = {}, self._trainer.optimizer
        if not (self._settings.logging.optimizer_stats and self._logs_this_step()):
            yield
            return
        before = [weight.clone() for weight in optimizer.weights()]
        yield
        torch._foreach_sub_(before, optimizer.weights())
        weight, update = optimizer.norm(optimizer.weights()), optimizer.norm(before)
        self._update_metrics = {"weight_norm": weight, "update_norm": update, "update_ratio": update / weight}

    def step(self, metrics: Metrics, grad_norm: float) -> None:
        position, phases = self._position, self._trainer.timer.take()
        seconds, self._last_elapsed = position.elapsed_s - self._last_elapsed, position.elapsed_s
        flops, tokens, self._flops, self._tokens = self._flops, self._tokens, 0.0, 0
        self._timetable.step_ended(seconds)
        if self._log is None:
            return
        seconds_left = self._total_steps and self._timetable.seconds_left(self._total_steps)
        if seconds_left and self._timetable.knows_pace and not self._has_said_total:
            self._say_total(seconds_left)
        skipped, means = not math.isfinite(grad_norm), metrics.as_logged()
        if metrics.dropped_pairs and not self._has_dropped:
            self._has_dropped = True
            logger.warning("episodes that are too long for the model drop demonstrations. `dropped_pairs` counts them.")
        if skipped:
            logger.warning("skipped step %d, whose gradient is not finite", position.step)
        if skipped or self._logs_this_step():
            self.write(
                "train",
                **means,
                grad_norm=grad_norm,
                lr=position.lr,
                skipped=skipped,
                log_z_mean=metrics.log_z / metrics.target_tokens,
                log_z_max=metrics.log_z_max,
                tokens_per_s=tokens / seconds,
                peak_share=flops / seconds / self._peak,
                time_left_s=seconds_left,
                **phases,
                **self._update_metrics,
                **read_machine(self._trainer.world.device),
            )
        shown = {"epoch": position.epoch, "loss": means["loss"], "top1": means["top1"], "lr": position.lr}
        self.bar.update(position.step, seconds_left, **shown, **{"tokens/s": tokens / seconds})

    def _say_total(self, seconds_left: float) -> None:
        self._has_said_total = True
        logger.info(
            "at %.3g s a step the run takes about %s in total, validations and evaluations included; %s are left",
            *(self._timetable.step_seconds, describe_duration(self._position.elapsed_s + seconds_left)),
            describe_duration(seconds_left),
        )
        if seconds_left > DAY_S and self._trainer.world.device.type == "cpu":
            logger.info(
                "that is days on this CPU. These presets finish on two cores: --config demo in about 5 minutes, "
                "and --config cpu or --config cpu-full within 30. Give each an --out-dir of its own."
            )

    def write(self, kind: str, **values: Any) -> None:
        if self._log is not None:
            position = self._position
            clock = {"tokens": position.tokens, "elapsed_s": position.elapsed_s}
            record = {"kind": kind, "step": position.step, "epoch": position.epoch, **values, **clock}
            self._check_lease()
            self._log.write(record)
            self._trackers.log(record)

    def _check_lease(self) -> None:
        """While this job was frozen, another may have taken over the run folder and its log."""
        if self._lease is not None:
            self._lease.check_if_due()

    def find(self, kind: str, name: str) -> Record | None:
        """The line of this kind and this set that has been logged at the current step, if any."""
        return None if self._log is None else self._log.find(kind, self._position.step, name)

    def sync(self) -> None:
        """Flush the log. A checkpoint must not reach the disk before the logged lines of the steps that it holds."""
        if self._log is not None:
            self._log.sync()

    def close(self) -> None:
        if self._log is not None:
            self._trackers.close()
            self._log.close()
