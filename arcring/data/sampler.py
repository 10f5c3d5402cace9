"""Training episodes. Episode N is a function of the seed and N, so one cursor is all the state that data has."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arcring.config.settings import MAX_CONTEXT_PAIRS, EpisodeSettings, ModelSettings
from arcring.data.augmentation import DIHEDRAL_COUNTS, IDENTITY, View, draw_colours, free_colours
from arcring.data.batches import EpisodeTokenizer, fitted
from arcring.data.episodes import NULL_TASK_ROW, Episode, draw_slots
from arcring.errors import UserError
from arcring.tasks.corpus import TASKS_PER_GENERATOR, Corpus
from arcring.tasks.draws import Draws, permutation
from arcring.tasks.task import Pair

VERSION = 1
"""A saved cursor means the same episodes only under the same version."""


class _DrawnTask(NamedTuple):
    pairs: int
    pair: Callable[[int], Pair]
    """Reads one of the usable pairs. A stored task may have thousands."""
    free_colours: tuple[int, ...]
    task_row: int
    source: str


class Sampler:
    def __init__(
        self,
        corpus: Corpus,
        model: ModelSettings,
        settings: EpisodeSettings,
        seed: int,
        task_rows: Mapping[str, int],
        tokenizer: EpisodeTokenizer | None = None,
    ) -> None:
        """With a `tokenizer`, episodes leave out the demonstrations for which its model has no room."""
        self._tokenizer = tokenizer
        self.corpus, self.model, self.settings, self.seed, self.task_rows = corpus, model, settings, seed, task_rows
        self._weights = corpus.weights(settings.small_task_bias)
        self._order = lru_cache(maxsize=2)(self._draw_order)
        self._traits = lru_cache(maxsize=4096)(self._find_traits)

    def episodes(self, start: int, stop: int) -> list[Episode]:
        return [self.episode(number) for number in range(start, stop)]

    def episode(self, number: int) -> Episode:
        epoch, place = divmod(number, len(self.corpus))
        member = int(self._order(epoch)[place])
        task = self._stored(member) if member < len(self.corpus.members) else self._generated(member, number)
        task_row = task.task_row
        settings, draws = self.settings, Draws("episode", self.seed, number)

        most = min(settings.most_context_pairs, task.pairs - 1)
        fewest = most if settings.min_context_pairs is None else min(settings.min_context_pairs, most)
        count = fewest + draws.below(most - fewest + 1)
        query, *context = map(task.pair, draws.sample(task.pairs, 1 + count))
        dihedral = draws.below(DIHEDRAL_COUNTS[settings.symmetries])
        colours = draw_colours(task.free_colours, draws) if draws.uniform() < settings.recolour_rate else IDENTITY
        if draws.uniform() < settings.null_task_rate:
            task_row = NULL_TASK_ROW
        slots, upright = draw_slots(count, draws), draws.uniform() < self.model.upright_share
        view = View(0 if upright else dihedral, colours)
        episode = Episode(context, slots, query.input, query.output, view, task_row, upright, source=task.source)
        episode = episode.augmented(settings.augment, self.model.max_side, self.seed, number)
        return episode if self._tokenizer is None else self._fitted(episode, self._tokenizer)

    def _fitted(self, episode: Episode, tokenizer: EpisodeTokenizer) -> Episode:
        if (found := fitted(episode, tokenizer)) is None:
            side = max(max(grid.shape) for grid in (episode.query, episode.answer) if grid is not None)
            raise UserError(f"a pair is too long for the model, even alone. Set --max-side below {side} to skip it.")
        return found

    def require_room(self, tokenizer: EpisodeTokenizer) -> None:
        """Refuse now, and not in the step that draws it, the largest pair if it is too long for the model."""
        for part in self.corpus.parts:
            heights, widths = (part.tasks.shapes[:, side::2].astype(np.int64) for side in (0, 1))
            for dihedral, rows in enumerate((heights, widths)[: 1 + (self.settings.symmetries == "dihedral")]):
                if (sizes := (heights * widths + rows).sum(1) * part.usable).any():
                    given, output = part.tasks.pair(int(sizes.argmax()))
                    self._fitted(Episode((), (), given, output, View(4 * dihedral)), tokenizer)

    def mean_tokens(self, tokenizer: EpisodeTokenizer, samples: int = 1000) -> float:
        return sum(sum(tokenizer.lengths(episode)) for episode in self.episodes(0, samples)) / samples

    def _draw_order(self, epoch: int) -> NDArray[np.intp]:
        """An epoch's tasks. Evenly spaced picks give each its share, and with equal weights exactly one episode."""
        count = len(self.corpus)
        ends = np.cumsum(self._weights / self._weights.max())
        offset = (Draws("offset", self.seed, epoch).below(1024) + 0.5) / 1024
        picks = ends.searchsorted((np.arange(count) + offset) * (ends[-1] / count))
        return picks[permutation(count, "order", self.seed, epoch)]

    def _stored(self, member: int) -> _DrawnTask:
        part, row = self.corpus.members[member]
        tasks, pairs = self.corpus.parts[part].tasks, self._usable_pairs(part, row)
        return _DrawnTask(len(pairs), lambda at: tasks.pair(pairs[at]), *self._traits(member), self.corpus.names[part])

    def _generated(self, member: int, number: int) -> _DrawnTask:
        """A generated task never comes back, so it has the embedding for unknown tasks."""
        corpus = self.corpus
        place = (member - len(corpus.members)) // TASKS_PER_GENERATOR
        pairs = corpus.generate(corpus.generators[place], self.seed, number)
        free = free_colours(pairs[:MAX_CONTEXT_PAIRS], self.model.task_embedding)
        return _DrawnTask(len(pairs), pairs.__getitem__, free, NULL_TASK_ROW, corpus.names[len(corpus.parts) + place])

    def _usable_pairs(self, part: int, row: int) -> NDArray[np.intp]:
        tasks, _, usable = self.corpus.parts[part]
        first = tasks.pair_starts[row]
        return first + np.flatnonzero(usable[first : tasks.pair_starts[row + 1]])

    def _find_traits(self, member: int) -> tuple[tuple[int, ...], int]:
        """The colours that a task's views may permute, and its row of the task embedding."""
        part, row = self.corpus.members[member]
        tasks, pairs = self.corpus.parts[part].tasks, self._usable_pairs(part, row)
        demos = pairs[pairs < tasks.pair_starts[row] + tasks.demo_counts[row]][:MAX_CONTEXT_PAIRS]
        free = free_colours([tasks.pair(index) for index in demos], self.model.task_embedding)
        return free, self.task_rows.get(tasks.keys[row], NULL_TASK_ROW)
