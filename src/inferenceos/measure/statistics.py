"""Paired comparison on a log scale, with a stopping rule that allows for repeated testing."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import fmean, stdev
from typing import Literal

from inferenceos.record import Record

Outcome = Literal["improved", "retained", "inconclusive"]

MIN_CONFIRMED_GAIN = 1.05
# A "look" is one significance test of the blocks so far. Each key is the number of blocks at a
# look, and its value is that test's significance level. From the third block on, the levels add up
# to a 1% chance of a false "improved". Even counts let each setup run first equally often.
LOOKS = {2: 0.01, 3: 0.003, 4: 0.003, 6: 0.002, 8: 0.001, 10: 0.001}
FALSE_GAIN_RISK = round(sum(level for blocks, level in LOOKS.items() if blocks > 2), 6)
# An early look needs a large gain: 8x after 2 blocks, which noise never produces, and 1.3x after 3,
# which is more than a setup could gain from having run first more often.
EARLY_LOOKS = {2: 8.0, 3: 1.3}
FIRST_FULL_LOOK = 4
# Giving up can miss a gain but never report a false one, so it needs less certainty.
_GIVE_UP_RISK = 0.1


class Interval(Record):
    estimate: float
    low: float
    high: float


def interval(values: Sequence[float], risk: float = 0.025) -> Interval:
    """Return the geometric mean and its t interval. `risk` is the probability beyond each bound."""
    logs = [math.log(value) for value in values]
    margin = student_quantile(len(logs) - 1, risk) * stdev(logs) / math.sqrt(len(logs))
    mean = fmean(logs)
    return Interval(
        estimate=math.exp(mean), low=math.exp(mean - margin), high=math.exp(mean + margin)
    )


@cache
def student_quantile(degrees: int, risk: float) -> float:
    """Return the value that Student's t exceeds with probability `risk`, found by bisection."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        is_too_small = _student_probability_within(degrees, angle) < 1 - 2 * risk
        low, high = (angle, high) if is_too_small else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _student_probability_within(degrees: int, angle: float) -> float:
    """Return P(|t| < sqrt(degrees) tan(angle)), a finite sum of cosines for whole degrees."""
    is_odd, cosine = degrees % 2, math.cos(angle)
    total, term = 0.0, cosine if is_odd else 1.0
    for power in range(is_odd, degrees - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return 2 / math.pi * (angle + total) if is_odd else total


def decide(
    ratios: Sequence[float], minimum: float = MIN_CONFIRMED_GAIN
) -> tuple[Outcome, Interval] | None:
    """Return the verdict, given each block's speed-up so far, or None to run another block."""
    if len(ratios) not in LOOKS:
        return None
    gain = interval(ratios, LOOKS[len(ratios)])
    if huge_gain := EARLY_LOOKS.get(len(ratios)):
        return ("improved", gain) if gain.low > 1 and gain.estimate >= huge_gain else None
    if gain.low > 1 and gain.estimate >= minimum:
        return "improved", gain
    # The gain is not proven yet. Give up if more blocks are unlikely to prove a useful one. At the
    # four-block look the estimate is still rough, so it need only reach 1 instead of `minimum`.
    looks_too_small = gain.estimate < (1 if len(ratios) == FIRST_FULL_LOOK else minimum)
    is_surely_under_5_percent = interval(ratios, _GIVE_UP_RISK).high < MIN_CONFIRMED_GAIN
    if looks_too_small or is_surely_under_5_percent:
        return "retained", gain
    if len(ratios) == max(LOOKS):
        return "inconclusive" if gain.estimate >= MIN_CONFIRMED_GAIN else "retained", gain
    return None


def weighted_mean(values: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """Return the weighted geometric mean.

    With a geometric mean, a class's influence depends on its weight and not on its request time.
    """
    return math.exp(fmean([math.log(v) for v in values.values()], [weights[k] for k in values]))
