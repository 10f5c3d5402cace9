"""An episode: what the model reads, and the answer that it must write."""

from collections.abc import Sequence
from typing import NamedTuple

from arcring.config.settings import MAX_CONTEXT_PAIRS, EpisodeSettings, ModelSettings
from arcring.data.augmentation import IDENTITY, TURNS, View, draw_colours, free_colours
from arcring.tasks.draws import Draws
from arcring.tasks.task import Grid, Pair, Task

NULL_TASK_ROW = 0
SIZE_TOKENS = 2


class Episode(NamedTuple):
    """The grids are as the task has them. The view is applied when they become tokens."""

    context: Sequence[Pair]
    slots: Sequence[int]
    """A number from 1 for each context pair, which ties its input to its output. The query has 0."""
    query: Grid
    answer: Grid | None
    view: View = View()
    task_row: int = NULL_TASK_ROW
    upright: bool = False
    """Use the task's second set of weights, which never sees it turned."""

    @property
    def target_tokens(self) -> int:
        return 0 if self.answer is None else SIZE_TOKENS + self.answer.size

    def lengths(self, model: ModelSettings) -> tuple[int, int]:
        """Tokens in the encoder and in the decoder."""
        context = sum(grid.size for pair in self.context for grid in pair if grid is not None)
        if model.query_in == "encoder":
            return context + self.query.size, self.target_tokens
        return context, self.query.size + self.target_tokens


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
    demos = [pair for pair in task.demos if fits(pair, model.max_side)]
    pairs = min(len(demos), settings.most_context_pairs)
    free = free_colours(demos, model.task_embedding)
    turns = 1 if upright else TURNS[settings.symmetries]
    episodes: dict[object, Episode] = {}
    for number in range(count):
        draws = Draws("test", number)
        round_, turn = divmod(number, turns)
        # The first round of turns keeps the colours. Later rounds change them as often as training did.
        recoloured = int((round_ + 1) * settings.recolour_rate) > int(round_ * settings.recolour_rate) and round_ > 0
        view = View(turn, draw_colours(free, draws) if recoloured else IDENTITY)
        chosen, slots = draws.sample(len(demos), pairs), draw_slots(pairs, draws)
        episode = Episode([demos[index] for index in chosen], slots, query, None, view, task_row, upright)
        episodes.setdefault((view, *chosen, *slots), episode)
    return list(episodes.values())
