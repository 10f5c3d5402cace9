"""When a run saves, validates and evaluates."""

from typing import NamedTuple

from arcring.config.settings import Settings
from arcring.errors import UserError
from arcring.tasks.splits import EvalSet
from arcring.training.position import Position

VALIDATION_METRICS = ("loss", "top1", "solved")


class Cadence(NamedTuple):
    """Every so many epochs, every so many steps, and at the end. 0 and None mean never."""

    epochs: int
    steps: int | None

    @classmethod
    def all_of(cls, settings: Settings) -> tuple["Cadence", "Cadence", "Cadence"]:
        """Those of saving, validation and evaluation."""
        saving, evaluation = settings.saving, settings.evaluation
        return (
            cls(saving.save_freq, saving.save_every_steps),
            cls(evaluation.eval_freq, evaluation.eval_every_steps),
            cls(evaluation.test_epochs, evaluation.test_every_steps),
        )

    @property
    def is_on(self) -> bool:
        return any(self)

    def is_due(self, position: Position, at_end: bool) -> bool:
        by_epoch = self.epochs and position.ended_epoch and position.epoch % self.epochs == 0
        by_step = self.steps and position.step % self.steps == 0
        return self.is_on and bool(at_end or by_epoch or by_step)

    def comes_between(self, first: int, last: int, steps_per_epoch: int) -> bool:
        """Whether it is due after some step that lies strictly between these two."""
        return any(
            every and (first // every + 1) * every < last for every in (self.epochs * steps_per_epoch, self.steps)
        )


def what_is_due(settings: Settings, position: Position, total_steps: int) -> tuple[bool, list[str]]:
    """Whether to save now, and which of "validation" and "evaluation" to run."""
    at_end = position.step >= total_steps
    if not position.step or (position.is_inside_step and not at_end):
        return False, []
    save, validate, evaluate = (cadence.is_due(position, at_end) for cadence in Cadence.all_of(settings))
    return at_end or (save and not position.bad_steps), ["validation"] * validate + ["evaluation"] * evaluate


def check_keep_best(settings: Settings, eval_sets: list[EvalSet]) -> None:
    """Refuse --keep-best for a metric that the run would never measure."""
    metric, (_, validation, evaluation) = settings.saving.keep_best, Cadence.all_of(settings)
    if metric is None:
        return
    if not eval_sets or not eval_sets[0].tasks.has_solutions:
        raise UserError(f"--keep-best {metric} needs solutions in the first set of --eval-data.")
    if metric in VALIDATION_METRICS and not validation.is_on:
        raise UserError(f"--keep-best {metric} needs validation. Set --eval-freq or --eval-every-steps.")
    if metric not in VALIDATION_METRICS and not evaluation.is_on:
        raise UserError(f"--keep-best {metric} needs full evaluation. Set --test-epochs or --test-every-steps.")
