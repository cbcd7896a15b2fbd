"""The benchmarks' intervals and verdicts."""

import random

import pytest

from bench import intervals
from bench.intervals import MET, MISSED, OPEN, Interval


def rounds_of(*values):
    return [[value] for value in values]


def test_a_mean_has_the_interval_of_students_sleep_data():
    gains = rounds_of(1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4)
    assert intervals.mean(gains) == pytest.approx((1.58, 0.7001, 2.4599), abs=1e-3)


@pytest.mark.parametrize("rounds", [2, 3, 5, 14])
def test_a_ratios_interval_holds_the_truth_19_times_in_20_though_a_rounds_samples_move_together(rounds):
    generator = random.Random(rounds)

    def turn(truth):
        of_this_process = generator.gauss(truth, 0.1 * truth)
        return [generator.gauss(of_this_process, 0.01 * truth) for _ in range(5)]

    held = 0
    for _ in range(1000):
        found = intervals.ratio([turn(1) for _ in range(rounds)], [turn(2) for _ in range(rounds)])
        held += found.low <= 0.5 <= found.high
    assert 930 <= held <= 985


def test_more_samples_of_the_same_rounds_narrow_nothing():
    ours = rounds_of(1.0, 1.2, 0.9)
    theirs = rounds_of(2.0, 2.1, 2.2)
    assert intervals.ratio([samples * 100 for samples in ours], theirs) == intervals.ratio(ours, theirs)


def test_a_drift_that_slows_both_sides_alike_cancels():
    found = intervals.ratio(rounds_of(1.0, 1.5, 1.2, 1.1), rounds_of(2.0, 3.0, 2.4, 2.2))
    assert found == pytest.approx((0.5, 0.5, 0.5), abs=1e-6)


@pytest.mark.parametrize("theirs", [(0.3, -0.3, 0.003), (0.001, 0.4, 0.9), (0, 0, 0), (-1, -1, -1)])
def test_a_denominator_that_may_be_zero_gives_no_ratio_and_no_verdict(theirs):
    found = intervals.ratio(rounds_of(0.16, 0.165, 0.17), rounds_of(*theirs))
    assert found.value is None
    assert f"{found:.2f}" == "unbounded"
    assert intervals.at_most(found, 0.6) == OPEN
    assert intervals.at_least(found, 0.6) == OPEN


def test_one_round_decides_nothing():
    assert intervals.at_most(intervals.ratio([[1] * 50], [[100] * 50]), 0.5) == OPEN
    assert f"{intervals.mean([[1, 2, 9]]):.1f}" == "2.0 (one round)"


def test_rounds_that_cannot_be_paired_are_refused():
    with pytest.raises(ValueError, match="got 2 and 3"):
        intervals.ratio(rounds_of(1, 1), rounds_of(2, 2, 2))


@pytest.mark.parametrize(
    ("target", "at_most", "at_least"),
    [(0.3, MISSED, MET), (0.4, OPEN, MET), (0.45, OPEN, OPEN), (0.6, MET, OPEN), (0.7, MET, MISSED)],
)
def test_a_verdict_is_open_while_the_interval_spans_the_target(target, at_most, at_least):
    interval = Interval(0.5, 0.4, 0.6)
    assert intervals.at_most(interval, target) == at_most
    assert intervals.at_least(interval, target) == at_least
