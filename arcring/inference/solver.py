"""Solving from Python, with no process group."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar, get_type_hints

import torch

from arcring.config.plugins import PLUGIN_GROUPS, load_plugin
from arcring.config.request import with_portable_model
from arcring.config.settings import InferenceSettings, check_limits
from arcring.config.values import check_values, typed
from arcring.errors import UserError
from arcring.files import user_path
from arcring.inference.loading import read_ensemble, solving_settings
from arcring.inference.options import AdaptationSettings
from arcring.inference.runner import Answers, Report, Runner
from arcring.inference.scores import leaked_tasks
from arcring.runtime.device import choose_device, preserved_arithmetic
from arcring.runtime.stopping import Background
from arcring.runtime.world import World
from arcring.tasks.sources import load_source, parse_tasks
from arcring.tasks.submission import as_json

ADAPTATION = get_type_hints(AdaptationSettings)
RUN_SETTINGS = [*(field.name for field in fields(InferenceSettings) if field.name != "use_ema")]
RUN_SETTINGS += ["context_pairs", "model_args"]

T = TypeVar("T")

_one_at_a_time = threading.Lock()  # The default dtype, TF32 and determinism belong to the whole process.


class Solver:
    """A trained model, from a run folder, a checkpoint or an export. A list of them is an ensemble.

    `device` is "auto", "cpu" or "cuda". `precision` and `use_ema` are as the flags, and by default the run's.
    A run that was trained with `model_class` or `augment` needs them again, and `loss` in order to adapt. Each is a
    `MODULE:NAME`, or the class or function itself. Anything that cannot be used raises `arcring.UserError`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
        *,
        pretrained: str | os.PathLike[str] | None = None,
        prompt_format: str | Callable[..., Any] | None = None,
        device: str = "auto",
        precision: str | None = None,
        use_ema: bool | None = None,
        model_class: str | Callable[..., Any] | None = None,
        model_args: Mapping[str, Any] | Sequence[str] | None = None,
        loss: str | Callable[..., Any] | None = None,
        augment: str | Callable[..., Any] | None = None,
    ) -> None:
        given: dict[str, Any] = {"device": str(device), "precision": precision, "use_ema": use_ema}
        given |= {"model_class": model_class, "model_args": model_args, "loss": loss, "augment": augment}
        given |= {"pretrained": pretrained, "prompt_format": prompt_format}
        changes = with_portable_model(check_values([item for item in given.items() if item[1] is not None], "Solver"))
        wanted = changes.pop("device")
        gpu = torch.cuda.current_device() if wanted != "cpu" and torch.cuda.is_available() else 0
        self._world = World(choose_device(wanted, gpu))
        paths = list(path) if isinstance(path, Iterable) and not isinstance(path, str) else [path]
        if not (paths or pretrained) or not all(isinstance(each, str | os.PathLike) for each in paths):
            raise UserError(f"Solver: {path!r} is not the path of a model, or a list of such paths.")
        for name in filter(changes.get, PLUGIN_GROUPS):
            load_plugin(name, changes[name])  # In another thread, importing our caller would deadlock.
        members = self._isolated(
            lambda _: read_ensemble(
                [user_path(each) for each in paths] or [changes["pretrained"]], self._world, changes, adapts=False
            )
        )
        self._members = [replace(loaded) for _, loaded in members]  # Only the weights: each call builds its models.

    def solve(
        self, tasks: Mapping[str, Any] | str | os.PathLike[str], **settings: Any
    ) -> dict[str, list[dict[str, list[list[int]]]]]:
        """Kaggle's `{id: [{"attempt_1": grid, "attempt_2": grid}, ...]}` for a source or an `{id: task}` dict.

        `settings` are the inference and adaptation flags of `arcring solve`, such as `views` and `adapt_steps`, and
        `context_pairs` and `model_args`. No call affects a later one.
        """
        for name in settings:
            if name not in [*RUN_SETTINGS, *ADAPTATION]:
                raise UserError(
                    f"solve: there is no setting {name!r}. Choose from {', '.join([*RUN_SETTINGS, *ADAPTATION])}."
                )
        given = {name: value for name, value in settings.items() if value is not None}
        changes = check_values([item for item in given.items() if item[0] in RUN_SETTINGS], "solve")
        check_limits(changes)
        adaptation = AdaptationSettings(
            **{name: typed(given[name], ADAPTATION[name], "solve", name) for name in ADAPTATION if name in given}
        )
        if adaptation.adapt_steps == "auto":
            raise UserError('solve: adapt_steps="auto" needs the --time-limit of `arcring solve`. Give a number.')
        members = [
            replace(loaded, settings=solving_settings(loaded.settings, changes, bool(adaptation.adapt_steps)))
            for loaded in self._members
        ]
        task_set = (
            load_source(os.fspath(tasks)) if isinstance(tasks, str | os.PathLike) else parse_tasks(tasks, "tasks")
        )
        leaked_tasks(members, task_set)  # For its warnings.

        def answer(check_interrupt: Report) -> Answers:
            runner = Runner(members, task_set, self._world, adaptation)
            runner.run(check_interrupt)
            return runner.answers()

        return as_json(self._isolated(answer).submission)

    def _isolated(self, work: Callable[[Report], T]) -> T:
        """Do `work` as the command would, and leave the caller's settings of torch as they were.

        It runs in a new thread, since the grad mode, autocast and the denormal mode belong to a thread, and torch's
        workers keep the denormal mode of the thread that started them. `work` gets a function that raises after Ctrl-C.
        """
        abandoned = threading.Event()

        def check_interrupt(_done: int) -> None:
            if abandoned.is_set():
                raise KeyboardInterrupt

        def run() -> T:
            with _one_at_a_time, preserved_arithmetic():
                if self._world.device.type == "cuda":
                    torch.cuda.set_device(self._world.device)
                return work(check_interrupt)

        job = Background(run)
        try:
            return job.result()
        finally:
            abandoned.set()
            job.join()
