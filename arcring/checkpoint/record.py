"""What a checkpoint records of its run: the settings, the training data and the known tasks."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from arcring.attention.balance import TOKEN_WORK
from arcring.checkpoint.reading import Checkpoint
from arcring.config.plugins import as_recorded
from arcring.config.settings import DataSettings, Settings
from arcring.config.values import Values, build, check_values, flatten, without_launch
from arcring.data import sampler
from arcring.errors import UserError
from arcring.models.family import family_of
from arcring.tasks.corpus import Corpus
from arcring.tasks.overlap import Exclusion, TrainedOn
from arcring.tasks.splits import Splits, without_generators

FORMAT = 1
_EXCLUSION_KEYS = {"excluded": "inputs", "excluded_recoloured": "recoloured_inputs", "kept_demos": "demos"}
_LATER_KEYS = (
    "init_from_as_given",
    "parent_run_id",
    "eval_fingerprints",
    "base_fingerprint",
)  # Older states lack them.


@dataclass(frozen=True)
class RunRecord:
    """All of a run's state that does not change from step to step."""

    run_id: str
    settings: Settings
    config: str | None
    config_values: Values
    data_fingerprint: str
    excluded: Exclusion
    task_keys: tuple[str, ...]
    """The tasks that have a row of the task embedding, after the null row."""
    init_from: str | None = None
    """The checkpoint or export that the run began from."""
    init_from_as_given: str | None = None
    parent_run_id: str | None = None
    eval_fingerprints: dict[str, str] | None = None
    """By the name of the set."""
    base_fingerprint: str | None = None
    """That of the pretrained model's files."""
    trained_on: TrainedOn | None = None
    """With the pairs of the runs that it began from. None for older weights, which do not record it."""
    token_work: int = TOKEN_WORK
    """The model family's when the run began. It decides the layouts, and so the rounding and the dropout masks."""

    @cached_property
    def task_rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.task_keys, 1)}

    @cached_property
    def _as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "sampler": sampler.VERSION,
            "run_id": self.run_id,
            "settings": without_launch(flatten(self.settings)),
            "config": self.config,
            "config_values": without_launch(self.config_values),
            "data_fingerprint": self.data_fingerprint,
            **{
                key: [f"{value:016x}" for value in getattr(self.excluded, name)]
                for key, name in _EXCLUSION_KEYS.items()
            },
            "task_keys": self.task_keys,
            "init_from": self.init_from,
            "token_work": self.token_work,
            **{name: getattr(self, name) for name in _LATER_KEYS},
            "trained_on_is_complete": self.trained_on is not None and self.trained_on.is_complete,
            "trained_on_kept_out": self.trained_on and [f"{value:016x}" for value in sorted(self.trained_on.kept_out)],
        }

    def state(self, progress: dict[str, Any]) -> dict[str, Any]:
        return self._as_json | {"progress": progress}

    @property
    def trained_on_bytes(self) -> bytes:
        """What is stored beside the state, since it grows with the data."""
        return b"" if self.trained_on is None else self.trained_on.keys.astype("<u8", copy=False).tobytes()

    def require_same_base(self, settings: Settings, origin: object) -> None:
        """The pretrained model may have moved, but its files must be the same."""
        was, now = self.settings.model.pretrained, settings.model.pretrained
        if not (was or now):
            return
        if not (was and now) or self.base_fingerprint not in (None, family_of(settings).base_fingerprint()):
            raise UserError(
                f"{origin} was trained from {was or 'random weights'}, and --pretrained {now or 'none'} is another "
                "model, or has changed since. Name a copy of the same model, or begin a new run in another --out-dir."
            )

    def find_corpus(self, *elsewhere: DataSettings) -> Corpus | None:
        """The run's own training data without its generators, from `elsewhere` or from where it was then."""
        for data in dict.fromkeys(map(without_generators, [*elsewhere, self.settings.data])):
            with suppress(UserError):
                splits = Splits.load(data if data.train_on_eval_demos else replace(data, eval_data=()))
                corpus = splits.corpus(self.settings.model.max_side, self.excluded)
                if corpus.fingerprint == self.data_fingerprint.partition("+")[0]:
                    return corpus
        return None

    def known_pairs(self, corpus: Corpus | None) -> TrainedOn:
        """`trained_on`, or for older weights what their `corpus` shows, if that has been found."""
        if self.trained_on is not None:
            return self.trained_on
        own = TrainedOn(is_complete=False) if corpus is None else corpus.trained_on()
        return own if self.init_from is None else replace(own, is_complete=False)

    @cached_property
    def found_pairs(self) -> TrainedOn:
        """As `known_pairs`. Only for older weights does it look for the training data."""
        return self.trained_on or self.known_pairs(self.find_corpus())

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "RunRecord":
        state, origin = checkpoint.state, str(checkpoint.path)
        if "settings" not in state:
            raise UserError(f"{origin} holds no settings of a run. Give a checkpoint that `arcring train` wrote.")
        if state["format"] > FORMAT or state["sampler"] > sampler.VERSION:
            raise UserError(f"{origin} has a newer format than this arcring reads. Upgrade arcring.")
        excluded = {
            name: tuple(int(value, 16) for value in state.get(key, ())) for key, name in _EXCLUSION_KEYS.items()
        }
        keys, kept_out = np.frombuffer(checkpoint.trained_on, "<u8"), state.get("trained_on_kept_out")
        trained_on = TrainedOn(
            keys, state.get("trained_on_is_complete", False), frozenset(int(value, 16) for value in kept_out or ())
        )
        return cls(
            state["run_id"],
            build(as_recorded(check_values(state["settings"].items(), origin))),
            state["config"],
            as_recorded(check_values(state["config_values"].items(), origin)),
            state["data_fingerprint"],
            Exclusion(**excluded),
            tuple(state["task_keys"]),
            state["init_from"],
            **{name: state.get(name) for name in _LATER_KEYS},
            trained_on=trained_on if len(keys) or kept_out is not None else None,
            token_work=state.get("token_work", TOKEN_WORK),
        )
