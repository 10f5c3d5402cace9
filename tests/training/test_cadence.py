from itertools import chain, cycle, repeat

import pytest

from arcring.training.schedule import UNKNOWN_STEPS, PaceMeter, TimedLength, timed_length


def measure(length, steps, compiles=False, first=1):
    """Give a meter `steps`, as (seconds, tokens), until it has fixed `length`. Returns the step at which it did."""
    meter = PaceMeter(length, compiles)
    for step, (seconds, tokens) in enumerate(steps, first):
        meter.add(step, seconds, tokens)
        if length.is_fixed:
            return step
        assert length.steps > step


@pytest.mark.parametrize("minutes", [0.1, 1, 15, 600])
def test_compilation_does_not_distort_the_pace(minutes):
    slow = [(90, 1000), (40, 1000), (0.1, 1000), (20, 1000)]
    step = measure(length := TimedLength(minutes), chain(slow, repeat((0.1, 1000))), compiles=True)
    assert length.steps == round(600 * minutes) and step <= min(301, length.steps / 4 + 1)


def test_large_batches_count_towards_the_pace():
    measure(length := TimedLength(10), cycle([(0.01, 10), (0.01, 10), (0.01, 10), (0.97, 1000)]))
    assert length.steps == pytest.approx(2400, rel=0.05)


@pytest.mark.parametrize("steps_a_launch", [1, 2, 25])
def test_a_run_that_is_always_stopped_early_still_gets_its_length(steps_a_launch):
    length, step = TimedLength(1), 0
    while not (length := timed_length(1, length, step, 0)).is_fixed:
        step = measure(length, repeat((0.125, 100), steps_a_launch), first=step + 1) or step + steps_a_launch
    assert length.steps == 480


def test_other_minutes_count_the_time_already_trained():
    assert timed_length(1, None, 0, 0).steps == UNKNOWN_STEPS
    measure(saved := TimedLength(1), repeat((1, 100)))
    assert timed_length(1, saved, 30, 999) == saved
    assert timed_length(0.25, saved, 30, 999).steps == 30
    longer = timed_length(2, saved, 30, 999)
    assert longer.steps == 120 and not longer.is_fixed
    measure(longer, repeat((0.5, 100)), first=31)
    assert longer.steps == 30 + 180
    measure(counted_before := timed_length(1, None, 10, 40), repeat((1, 100)), first=11)
    assert counted_before.steps == 30
