"""Paired comparison on a log scale, with a stopping rule that survives repeated looks."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Literal

from inferenceos.record import Record

Outcome = Literal["improved", "retained", "inconclusive"]

MINIMUM_GAIN = 1.05
# The data are looked at only after these numbers of blocks, each an even number so that both
# orders have had equal turns. The chances of a false "improved" add up to 1%.
LOOKS = {4: 0.004, 6: 0.002, 8: 0.002, 10: 0.002}
# Giving up early can lose a gain, but never invent one, so it needs less certainty.
_GIVE_UP_RISK = 0.1


class Interval(Record):
    estimate: float
    low: float
    high: float


def interval(values: Sequence[float], risk: float = 0.025) -> Interval:
    """The geometric mean, with Student's bounds. `risk` is the chance beyond each bound."""
    from scipy.special import stdtrit

    logs = [math.log(value) for value in values]
    margin = float(stdtrit(len(logs) - 1, 1 - risk)) * stdev(logs) / math.sqrt(len(logs))
    mean = fmean(logs)
    return Interval(
        estimate=math.exp(mean), low=math.exp(mean - margin), high=math.exp(mean + margin)
    )


def decide(
    ratios: Sequence[float], minimum: float = MINIMUM_GAIN
) -> tuple[Outcome, Interval] | None:
    """The verdict on one speed-up for each block so far; None means run another block."""
    if len(ratios) not in LOOKS:
        return None
    gain = interval(ratios, LOOKS[len(ratios)])
    if gain.low > 1 and gain.estimate >= minimum:
        return "improved", gain
    least = 1 if len(ratios) == min(LOOKS) else minimum
    if interval(ratios, _GIVE_UP_RISK).high < MINIMUM_GAIN or gain.estimate < least:
        return "retained", gain
    if len(ratios) == max(LOOKS):
        return "inconclusive" if gain.estimate >= MINIMUM_GAIN else "retained", gain
    return None


def weighted_mean(values: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """Geometric, so that no class counts for more because its requests are longer."""
    return math.exp(fmean([math.log(v) for v in values.values()], [weights[k] for k in values]))
