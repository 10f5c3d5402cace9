import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from arcring.config.request import Request
from arcring.data.batches import never_cancel
from arcring.inference import plan
from arcring.inference.loading import LoadedModel
from arcring.models.buckets import Buckets, Shape, cost
from arcring.models.grid.tokenizer import SIZE_TOKENS
from arcring.tasks.sources import load_source

H100_TOKENS = 345_000  # The gpu preset's default for 80 GiB.


def step_shapes(cells, encoder_lengths, start):
    """What each step needs of a cache, if it settles one cell of every answer. The longest answers are first."""
    unfinished = np.searchsorted(np.negative(cells), -np.arange(cells[0]))
    longest = np.maximum.accumulate(encoder_lengths).clip(1)[unfinished - 1]
    return list(map(Shape, unfinished.tolist(), longest.tolist(), range(start + 1, start + 1 + cells[0])))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 200), st.integers(1, 200)), min_size=1),
    st.integers(1, 10**5),
)
def test_every_group_fits_its_tokens_and_each_of_its_steps_a_bucket(rows, tokens):
    encoder, expected, cells = zip(*rows, strict=True)
    buckets = Buckets.for_lengths(tokens, [(read, 2 + size) for read, size in zip(encoder, expected, strict=True)], 202)
    assert len(buckets.shapes) <= 12
    assert all(shape.rows * (shape.encoder + shape.decoder) <= tokens for shape in buckets.shapes)
    groups = list(buckets.groups(cells, max(encoder), 2))
    assert sorted(row for group in groups for row in group) == list(range(len(rows)))
    for group in groups:
        steps = step_shapes([cells[row] for row in group], [encoder[row] for row in group], 2)
        assert len(group) == 1 or len(group) * (max(encoder) + steps[-1].decoder) <= tokens
        for step in steps:
            assert buckets.smallest(step) or tokens < max(encoder) + 256


def test_an_evaluation_of_the_gpu_preset_has_a_dozen_shapes_and_bounded_padding(monkeypatch):
    """On all of ARC-AGI-1's evaluation set, for a model that gets every size right. `-s` prints the counts."""
    monkeypatch.setattr(plan, "uses_graphs", lambda loaded: True)
    flags = ["--config", "gpu", "--generate-tokens", str(H100_TOKENS), "--rescore-views", "0"]
    loaded, tasks = LoadedModel(Request.parse(flags).fresh(), {}, {}, torch.device("meta")), load_source("arc1:eval")
    generation = plan.Plan([loaded], tasks.without_solutions())
    sizes = {(task.id, index): pair.output.size for task in tasks for index, pair in enumerate(task.tests)}
    first, stage = generation.stages({})
    first(never_cancel)
    work, used, needed, groups = [item.data for item in stage(never_cancel) if item.data.rows], [], 0, 0
    for batch in work:
        cells, encoder = [sizes[job.task, job.test] for job in batch.jobs], [row.encoder for row in batch.rows]
        needed += sum(
            size * cost(Shape(1, read, SIZE_TOKENS + size // 2)) for size, read in zip(cells, encoder, strict=True)
        )
        for rows in batch.buckets.groups(cells, max(encoder), SIZE_TOKENS):
            steps = step_shapes([cells[row] for row in rows], [encoder[row] for row in rows], SIZE_TOKENS)
            used += map(batch.buckets.smallest, steps)
            groups += 1
    padding = sum(map(cost, used)) / needed
    print(f"{generation.total} episodes, {len(work)} batches, {groups} groups, {len(used)} steps")
    print(f"{len(set(used))} graphs, {padding:.2f} times the unpadded work")
    assert len(set(used)) <= 12 and padding < 2 and groups < 1.5 * len(work)
