"""A task as text for a terminal."""

import itertools

from arcring.tasks.task import Grid, Pair, Task
from arcring.tasks.values import printable

# The nearest of a terminal's 256 colours to ARC's, each with a shade for its digit: (background, text).
_PALETTE = [(16, 240), (32, 231), (203, 16), (41, 16), (220, 16), (248, 16), (199, 16), (208, 16), (117, 16), (88, 231)]
_ARROW = "  ->  "


def draw_task(task: Task, colour: bool, columns: int) -> str:
    """Each output stands beside its input if that fits in `columns`, and below it otherwise."""
    lines = [printable(task.id + (f" ({task.family})" if task.family else ""))]
    for name, pairs in (("train", task.demos), ("test", task.tests)):
        for index, pair in enumerate(pairs):
            sizes = " -> ".join("?" if grid is None else f"{grid.shape[0]}x{grid.shape[1]}" for grid in pair)
            lines += ["", f"{name}[{index}]  {sizes}", *_draw_pair(pair, colour, columns)]
    return "\n".join(line.rstrip() for line in lines)


def _draw_pair(pair: Pair, colour: bool, columns: int) -> list[str]:
    width = pair.input.shape[1]
    cell = 2 if 2 * max(grid.shape[1] for grid in pair if grid is not None) <= columns else 1
    left = _draw_grid(pair.input, colour, cell)
    if pair.output is None:
        return left
    right = _draw_grid(pair.output, colour, cell)
    if cell * (width + pair.output.shape[1]) + len(_ARROW) > columns:
        return [*left, _ARROW.strip(), *right]
    return [
        (before or " " * cell * width) + (_ARROW if row == 0 else " " * len(_ARROW)) + after
        for row, (before, after) in enumerate(itertools.zip_longest(left, right, fillvalue=""))
    ]


def _draw_grid(grid: Grid, colour: bool, cell: int) -> list[str]:
    marks = [str(value).ljust(cell) for value in range(10)]
    if colour:
        marks = [f"\x1b[48;5;{back};38;5;{text}m{mark}" for mark, (back, text) in zip(marks, _PALETTE, strict=True)]
    return ["".join(marks[value] for value in row) + ("\x1b[0m" if colour else "") for row in grid.tolist()]
