"""From the data flags to a training corpus and named evaluation sets that are kept apart from it."""

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from arcring.config.settings import DataSettings
from arcring.errors import UserError
from arcring.tasks.corpus import Corpus
from arcring.tasks.draws import derive_seed, permutation
from arcring.tasks.overlap import Exclusion, describe_leak_by_id, leaks_by_id
from arcring.tasks.sources import TaskGenerator, absolute_source, is_generator, load_source, parse_source
from arcring.tasks.task import TaskSet

logger = logging.getLogger(__name__)

NAMED_SOURCE = re.compile(r"(\w[\w.+-]*)=(.+)", re.DOTALL)


@dataclass(frozen=True)
class EvalSet:
    name: str
    source: str
    tasks: TaskSet

    def subset(self, most: int | None) -> "EvalSet":
        """The tasks that have a test input, or a fixed choice of `most` of them."""
        rows = np.flatnonzero(self.tasks.test_counts)
        return replace(self, tasks=self.tasks.select(rows[permutation(len(rows), "subset")[:most]]))


@dataclass(frozen=True)
class Splits:
    settings: DataSettings
    training: list[tuple[TaskSet, float]]
    """The stored sources with their weights. Generators are not run until `corpus` is called."""
    eval_sets: list[EvalSet]

    @classmethod
    def load(cls, settings: DataSettings) -> "Splits":
        named = [name for name, _ in map(_split_name, settings.eval_data) if name]
        if twice := [name for name in named if named.count(name) > 1]:
            raise UserError(f"--eval-data names two sets {twice[0]!r}. Give each its own name.")

        def free_names(stem: str) -> Iterator[str]:
            names = (f"{stem}{number if number > 1 else ''}" for number in itertools.count(1))
            return (name for name in names if name not in named)

        eval_names = free_names("eval")
        held_out_names = free_names("holdout") if settings.eval_data else eval_names
        training, sets = [], [_load_eval_set(text, eval_names) for text in settings.eval_data]
        for source in without_generators(settings).train_data:
            tasks = load_source(source)
            if settings.holdout and tasks.test_counts.any():
                held = _hold_out(tasks, settings.holdout, source)
                sets.append(EvalSet(next(held_out_names), source, tasks.select(held)))
                tasks = tasks.select(np.setdiff1d(np.arange(len(tasks)), held))
            training.append((tasks, _weight(source)))
        return cls(settings, training, sets)

    def corpus(self, max_side: int, excluded: Exclusion | None = None) -> Corpus:
        """What to train on. Copies of the evaluation tests are left out, unless `excluded` is given."""
        stored = without_generators(self.settings).train_data
        generated = list(filter(is_generator, self.settings.train_data))
        for (tasks, _), source in zip(self.training, stored, strict=True):
            for each in self.eval_sets:
                if ids := leaks_by_id(each.tasks, tasks):
                    logger.warning("%s", describe_leak_by_id(ids, each.source, source))
        sources, names = list(self.training), [_short_name(source) for source in stored]
        if self.settings.train_on_eval_demos:
            sources += [
                (each.tasks.without_solutions(), self.settings.eval_demo_weight * _weight(each.source))
                for each in self.eval_sets
            ]
            names += [f"{each.name} demonstrations" for each in self.eval_sets]
        if not sources and not generated:
            raise UserError("there is nothing to train on. Give --train-data, such as arc1:train or a folder of tasks.")
        if excluded is None:
            excluded = Exclusion.of([each.tasks for each in self.eval_sets], [tasks for tasks, _ in self.training])
        names += map(_short_name, generated)
        names = [
            f"{name} ({names[: place + 1].count(name)})" if names.count(name) > 1 else name
            for place, name in enumerate(names)
        ]
        return Corpus(sources, max_side, excluded, [TaskGenerator(source) for source in generated], names)


def without_generators(settings: DataSettings) -> DataSettings:
    return replace(settings, train_data=tuple(source for source in settings.train_data if not is_generator(source)))


def with_absolute_sources(settings: DataSettings) -> DataSettings:
    """The same data, named so that a resume finds it from any working folder."""
    named = [(name, absolute_source(source)) for name, source in map(_split_name, settings.eval_data)]
    return replace(
        settings,
        train_data=tuple(map(absolute_source, settings.train_data)),
        eval_data=tuple(f"{name}={source}" if name else source for name, source in named),
    )


def describe_corpus(corpus: Corpus, max_side: int) -> None:
    logger.info("training on %s", corpus.describe())
    if corpus.leaked:
        logger.info("left out %d training pairs whose input is a copy of an evaluation test input", corpus.leaked)
    if corpus.too_large:
        logger.warning("skipped %d training pairs with a grid over --max-side %d", corpus.too_large, max_side)
    if corpus.idle_tasks:
        logger.warning("skipped %d training tasks that have no pair left", corpus.idle_tasks)


def _short_name(source: str) -> str:
    """A source's name in the metrics. It has no options or folders, so that it stays the same if the data moves."""
    return Path(parse_source(source).location).name or source


def _weight(source: str) -> float:
    return parse_source(source).weight or 1.0


def _split_name(text: str) -> tuple[str | None, str]:
    match = NAMED_SOURCE.fullmatch(text)
    return (match[1], match[2]) if match and not Path(text).exists() else (None, text)


def _load_eval_set(text: str, free_names: Iterator[str]) -> EvalSet:
    name, source = _split_name(text)
    tasks = load_source(source)
    if not tasks.test_counts.any():
        raise UserError(f"--eval-data {text}: these tasks have no test inputs. Use them with --train-data.")
    return EvalSet(name or next(free_names), source, tasks)


def _hold_out(tasks: TaskSet, amount: float, source: str) -> list[int]:
    """The rows to hold out. They do not depend on --seed, so runs can be compared."""
    families = defaultdict(list)
    with_tests: list[int] = np.flatnonzero(tasks.test_counts).tolist()
    for row in sorted(with_tests, key=lambda row: derive_seed("holdout", tasks.ids[row])):
        families[tasks.families[row]].append(row)
    held = [row for rows in families.values() for row in rows[: round(amount if amount >= 1 else amount * len(rows))]]
    if not 0 < len(held) < len(tasks):
        raise UserError(
            f"--holdout {amount:g} takes {len(held)} of the {len(tasks)} tasks of {source}. "
            "Choose an amount that takes some and leaves some."
        )
    return held
