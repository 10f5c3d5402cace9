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
from arcring.model.cost import training_flops
from arcring.runtime.precision import compute_dtype
from arcring.telemetry.console import Progress
from arcring.telemetry.machine import MachineMonitor, matmul_peak
from arcring.telemetry.records import MetricsLog, Record
from arcring.telemetry.trackers import Trackers
from arcring.training.metrics import Metrics
from arcring.training.pace import UNKNOWN_STEPS
from arcring.training.setup import Setup
from arcring.training.trainer import Trainer

logger = logging.getLogger(__name__)

CONFIG_FORMAT = 1


class Reporter:
    def __init__(self, setup: Setup, run_dir: Path, trainer: Trainer, lease: Lease | None) -> None:
        self._position, self._trainer, self._lease = setup.position, trainer, lease
        self._total_steps = None if setup.total_steps == UNKNOWN_STEPS else setup.total_steps
        self._settings, world, step = setup.record.settings, trainer.world, setup.position.step
        self.bar = Progress(self._total_steps or 0, step, "train", "step")
        self._first_step, self._first_elapsed = step, setup.position.elapsed_s
        self._last_elapsed = setup.position.elapsed_s
        self._flops, self._tokens = 0.0, 0
        self._update_metrics: dict[str, float] = {}
        self._log: MetricsLog | None = None
        if not world.is_main:
            return
        config = self._config(setup)
        self._config_path, self._config_values = run_dir / "config.json", config
        self._check_lease()
        write_json(self._config_path, config)
        self._log = MetricsLog(run_dir, step)
        options = self._settings.logging
        self._trackers = Trackers(
            run_dir,
            run_id=setup.record.run_id,
            settings=config["settings"],
            resume_step=step,
            tensorboard=options.tensorboard,
            wandb_project=options.wandb_project,
        )
        self._monitor = MachineMonitor(world.device)
        dtype = compute_dtype(self._settings.speed.precision, world.device)
        self._peak = world.size * matmul_peak(world.device, dtype)
        logger.info(
            "%s parameters in %s on %s; %d x %d ranks (data x ring); %s steps, %d an epoch",
            *(f"{config['parameters']:,}", str(dtype).removeprefix("torch."), world.device.type),
            *(trainer.topology.rings, trainer.topology.ring_size),
            self._total_steps or f"{self._settings.training.train_minutes:g} minutes of",
            setup.schedule.steps_per_epoch,
        )

    def _config(self, setup: Setup) -> Record:
        libraries = {name: version(name) for name in ("torch", "numpy", "arckit")}
        return {
            "format": CONFIG_FORMAT,
            "run_id": setup.record.run_id,
            "preset": setup.record.config,
            "parameters": self._trainer.parameter_count,
            "total_steps": self._total_steps,
            "settings": flatten(self._settings),
            "versions": {"arcring": __version__, "python": platform.python_version(), **libraries},
        }

    def set_total_steps(self, total_steps: int) -> None:
        """For a run that learns its length only once it has measured its pace."""
        self._total_steps = total_steps
        self.bar.report(self._position.step, total_steps)
        if self._log is not None:
            self._config_values["total_steps"] = total_steps
            write_json(self._config_path, self._config_values)

    def count_work(self, micro: MicroBatch) -> None:
        self._flops += training_flops(self._settings.model, micro.lengths)
        self._tokens += sum(map(sum, micro.lengths))

    def _logs_this_step(self) -> bool:
        step = self._position.step
        return step % self._settings.logging.log_every_steps == 0 or step == self._total_steps

    @contextmanager
    def watching_update(self) -> Iterator[None]:
        """Under --optimizer-stats, measure how far the update inside moves the weights. Collective."""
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
        if self._log is None:
            return
        skipped, means = not math.isfinite(grad_norm), metrics.as_logged()
        if skipped:
            logger.warning("skipped step %d, whose gradient is not finite", position.step)
        if skipped or self._logs_this_step():
            seconds_per_step = (position.elapsed_s - self._first_elapsed) / (position.step - self._first_step)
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
                time_left_s=self._total_steps and seconds_per_step * (self._total_steps - position.step),
                **phases,
                **self._update_metrics,
                **self._monitor.sample(),
            )
        shown = {"epoch": position.epoch, "loss": means["loss"], "top1": means["top1"], "lr": position.lr}
        self.bar.update(position.step, **shown, **{"tokens/s": tokens / seconds})

    def write(self, kind: str, **values: Any) -> None:
        if self._log is not None:
            position = self._position
            clock = {"tokens": position.tokens, "elapsed_s": position.elapsed_s}
            record = {"kind": kind, "step": position.step, "epoch": position.epoch, **values, **clock}
            self._check_lease()
            self._log.write(record)
            self._trackers.log(record)

    def _check_lease(self) -> None:
        """A job that was frozen may wake with the log of its successor open."""
        if self._lease is not None:
            self._lease.check_if_due()

    def find(self, kind: str, name: str) -> Record | None:
        """What has been logged at the current step."""
        return None if self._log is None else self._log.find(kind, self._position.step, name)

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the lines of its steps."""
        if self._log is not None:
            self._log.sync()

    def close(self) -> None:
        if self._log is not None:
            self._trackers.close()
            self._log.close()
