"""An episode: what the model reads, and the answer that it must write."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from arcring.config.settings import MAX_CONTEXT_PAIRS, EpisodeSettings, ModelSettings
from arcring.data.augmentation import DIHEDRAL_COUNTS, IDENTITY, UserTransform, View, draw_colours, free_colours
from arcring.tasks.draws import Draws
from arcring.tasks.task import Grid, Pair, Task

NULL_TASK_ROW = 0
PLAIN = View()


class Episode(NamedTuple):
    """The grids are as the task has them. The view is applied when they become tokens."""

    context: Sequence[Pair]
    slots: Sequence[int]
    """A number from 1 for each context pair, which ties its input to its output. The query has 0."""
    query: Grid
    answer: Grid | None
    view: View = PLAIN
    task_row: int = NULL_TASK_ROW
    upright: bool = False
    """Use the task's second set of weights, which never sees it rotated or reflected."""
    view_kind: int = 0
    """The kind of the view that `viewed` has applied."""
    source: str = ""
    """Where its task came from, in a run that has several sources."""
    dropped: int = 0
    """Context pairs that were left out, since the model has no room for them."""
    hints: Sequence[Grid] = ()
    """Answers that another view has found. They only speed up decoding."""

    def viewed(self) -> "Episode":
        """The same episode with the view applied to its grids."""
        view = self.view
        if view == PLAIN:
            return self
        context = [
            Pair(view.apply(given), None if output is None else view.apply(output)) for given, output in self.context
        ]
        answer = None if self.answer is None else view.apply(self.answer)
        return self._replace(
            context=context, query=view.apply(self.query), answer=answer, view=PLAIN, view_kind=view.kind
        )

    def augmented(self, name: str | None, max_side: int, *seed: int | str) -> "Episode":
        """With a draw of --augment in its view, unless that would make a grid too large."""
        if name is None:
            return self
        transform = UserTransform.draw(name, *seed)
        if any(max(transform.check(grid).shape) > max_side for grid in self._grids()):
            return self
        return self._replace(view=self.view._replace(transform=transform))

    def _grids(self) -> list[Grid]:
        return [grid for pair in (*self.context, (self.query, self.answer)) for grid in pair if grid is not None]

    def resized(self) -> "Episode":
        """An episode whose grids have as many cells as under the view. Only the user's transform changes that."""
        return self if self.view.transform is None else self.viewed()


def draw_slots(count: int, draws: Draws) -> list[int]:
    # Demonstrations are a set. Random slots train every slot, however few pairs an episode has.
    return [1 + slot for slot in draws.sample(MAX_CONTEXT_PAIRS, count)]


def fits(pair: Pair, max_side: int) -> bool:
    return all(max(grid.shape) <= max_side for grid in pair if grid is not None)


def query_episodes(
    task: Task,
    query: Grid,
    count: int,
    task_row: int,
    model: ModelSettings,
    settings: EpisodeSettings,
    upright: bool = False,
) -> list[Episode]:
    """`query` under at most `count` different views like those of training, without an answer. The first is plain."""
    return list(filter(None, draw_query_episodes(task, query, count, task_row, model, settings, upright)))


def draw_query_episodes(
    task: Task, query: Grid, count: int, task_row: int, model: ModelSettings, settings: EpisodeSettings, upright: bool
) -> Iterator[Episode | None]:
    """The draws of `query_episodes` one by one, with None for each that repeats an earlier one."""
    demos = [pair for pair in task.demos if fits(pair, model.max_side)]
    pairs = min(len(demos), settings.most_context_pairs)
    free = free_colours(demos, model.task_embedding)
    orientations = 1 if upright else DIHEDRAL_COUNTS[settings.symmetries]
    seen: set[object] = set()
    for number in range(count):
        draws = Draws("test", number)
        round_, dihedral = divmod(number, orientations)
        # The first round of orientations keeps the colours. Later rounds change them as often as training did.
        recoloured = int((round_ + 1) * settings.recolour_rate) > int(round_ * settings.recolour_rate) and round_ > 0
        view = View(dihedral, draw_colours(free, draws) if recoloured else IDENTITY)
        chosen, slots = draws.sample(len(demos), pairs), draw_slots(pairs, draws)
        episode = Episode([demos[index] for index in chosen], slots, query, None, view, task_row, upright)
        episode = episode.augmented(settings.augment if number else None, model.max_side, "test", number)
        draw = (episode.view, *chosen, *slots)
        yield None if draw in seen else episode
        seen.add(draw)
