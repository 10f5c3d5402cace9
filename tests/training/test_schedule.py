from itertools import islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arcring.config.settings import OptimizerSettings, TrainingSettings
from arcring.optim.schedule import learning_rate
from arcring.training.schedule import BatchSchedule

schedules = st.builds(
    BatchSchedule,
    st.builds(
        TrainingSettings,
        epochs=st.just(3),
        steps=st.none(),
        train_minutes=st.none(),
        train_tokens=st.none(),
        batch_size=st.integers(1, 7),
        grad_accum=st.integers(1, 3) | st.just("epoch"),
        steps_per_epoch=st.none() | st.integers(1, 3),
    ),
    st.integers(1, 20),
)


def three_epochs(schedule):
    spans = []
    for span in schedule.spans(0, 0):
        if span.start >= 3 * schedule.tasks:
            return spans
        spans.append(span)


@given(schedules)
def test_no_episode_is_repeated_or_skipped(schedule):
    spans = three_epochs(schedule)
    expected = [epoch * schedule.tasks + place for epoch in range(3) for place in range(schedule.epoch_size)]
    assert [number for span in spans for number in range(span.start, span.stop)] == expected
    assert sum(span.ends_epoch for span in spans) == 3
    assert sum(span.ends_step for span in spans) == schedule.total_steps(0, 0, 0)
    assert len(spans) == pytest.approx(schedule.total_steps(0, 0, 0) * schedule.batches_per_step)
    assert schedule.steps_per_epoch <= (schedule.settings.steps_per_epoch or schedule.tasks)


@given(schedules)
def test_a_resume_at_any_micro_batch_goes_on_the_same_way(schedule):
    spans, step, step_start = three_epochs(schedule), 0, 0
    for place, (before, span) in enumerate(pairwise(spans), 1):
        if before.ends_step:
            step, step_start = step + 1, span.start
        assert list(islice(schedule.spans(step_start, span.start), len(spans) - place)) == spans[place:]
        assert schedule.total_steps(step, step_start, 0) == schedule.total_steps(0, 0, 0)


def test_a_budget_of_tokens_gives_fewer_steps_to_longer_episodes():
    schedule = BatchSchedule(TrainingSettings(train_tokens=1e6, batch_size=10), 100)
    assert (schedule.total_steps(0, 0, 100), schedule.total_steps(0, 0, 200)) == (1000, 500)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1]),
        ("step", [0.5, 1, 0.5, 0.5, 0.25, 0.25, 0.2]),
        ("cosine", [0.5, 1, 1, 0.2 + 0.4 * (1 + 0.5**0.5), 0.6, 0.2 + 0.4 * (1 - 0.5**0.5), 0.2]),
        ("wsd", [0.5, 1, 1, 1, 1, 0.6, 0.2]),
    ],
)
def test_each_schedule_warms_up_and_stops_at_the_final_rate(schedule, expected):
    settings = OptimizerSettings(
        lr=1.0,
        lr_schedule=schedule,
        warmup_steps=2,
        final_lr_ratio=0.2,
        lr_step_epochs=2,
        lr_decay_rate=0.5,
        lr_decay_share=0.5,
    )
    assert [learning_rate(settings, step, 7, step - 1) for step in range(1, 8)] == pytest.approx(expected)
