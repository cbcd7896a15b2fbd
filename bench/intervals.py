"""Means and ratios with 95% intervals, and the verdict on a target.

Samples come in rounds, as a list of lists. Those of one round share a process and a moment, so they are not
independent, and a round counts as one number: its median. More samples steady that number, and more rounds narrow the
interval.

The intervals are Student's and Fieller's, which draw no random numbers, so the same samples give the same verdict.
A bootstrap would be far too narrow with five rounds.
"""

import math
import statistics
from typing import NamedTuple

MET = "met"
MISSED = "missed"
OPEN = "open"

# The 97.5th percentile of Student's t, by degrees of freedom.
_STUDENT_T = {
    1: 12.706,
    2: 4.303,
    3: 3.182,
    4: 2.776,
    5: 2.571,
    6: 2.447,
    7: 2.365,
    8: 2.306,
    9: 2.262,
    10: 2.228,
    12: 2.179,
    15: 2.131,
    20: 2.086,
    30: 2.042,
    60: 2.000,
}


class Interval(NamedTuple):
    """An estimate, and the ends of its 95% interval. A ratio that the samples do not bound has no `value`."""

    value: float | None
    low: float = -math.inf
    high: float = math.inf

    @property
    def bounded(self):
        return math.isfinite(self.low) and math.isfinite(self.high)

    def __format__(self, spec):
        if self.value is None:
            return "unbounded"
        if not self.bounded:
            return f"{self.value:{spec}} (one round)"
        low = format(self.low, spec)
        high = format(self.high, spec)
        if low == high:
            return low
        return f"{self.value:{spec}} ({low} to {high})"


def mean(rounds):
    """The mean of the rounds' medians. One round says nothing about the next, so its interval is unbounded."""
    medians = _medians(rounds)
    value = statistics.mean(medians)
    if len(medians) == 1:
        return Interval(value)
    margin = math.sqrt(_margin_factor(len(medians)) * statistics.variance(medians))
    return Interval(value, value - margin, value + margin)


def ratio(our_rounds, their_rounds):
    """Our mean over theirs. It is unbounded if the interval of their mean reaches zero.

    The two sides took turns, so the rounds are paired in order, and a drift that slows both alike cancels.

    Raises:
        ValueError: If the sides differ in their number of rounds.
    """
    if len(our_rounds) != len(their_rounds):
        raise ValueError(f"both sides must have as many rounds, got {len(our_rounds)} and {len(their_rounds)}")
    if mean(their_rounds).low <= 0:
        return Interval(None)
    ours = _medians(our_rounds)
    theirs = _medians(their_rounds)
    our_mean = statistics.mean(ours)
    their_mean = statistics.mean(theirs)
    factor = _margin_factor(len(ours))
    # The interval has each r for which that of `ours - r * theirs` contains zero: a * r**2 - 2 * b * r + c <= 0.
    a = their_mean**2 - factor * statistics.variance(theirs)
    b = our_mean * their_mean - factor * statistics.covariance(ours, theirs)
    c = our_mean**2 - factor * statistics.variance(ours)
    root = math.sqrt(max(b**2 - a * c, 0))  # Only rounding makes it negative.
    return Interval(our_mean / their_mean, (b - root) / a, (b + root) / a)


def at_most(interval, target):
    """The verdict on an upper limit: MET or MISSED if the whole interval is on that side of it, and otherwise OPEN."""
    if interval.high <= target:
        return MET
    if interval.low > target:
        return MISSED
    return OPEN


def at_least(interval, target):
    """The verdict on a lower limit: MET or MISSED if the whole interval is on that side of it, and otherwise OPEN."""
    if interval.low >= target:
        return MET
    if interval.high < target:
        return MISSED
    return OPEN


def _medians(rounds):
    return [statistics.median(samples) for samples in rounds]


def _margin_factor(count):
    """The square of a mean's margin, over the variance of its `count` values. Between table rows it errs wide."""
    freedom = max(row for row in _STUDENT_T if row < count)
    return _STUDENT_T[freedom] ** 2 / count
