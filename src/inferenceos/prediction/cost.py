"""The cost model: where a request's time goes, and what a change could gain."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from inferenceos.cards import Card, Offer
from inferenceos.measure.trial import Figures, mean_seconds
from inferenceos.options import Goal

Shape = Mapping[str, Figures]
"""A setup's speeds for each class of the workload."""

CURVE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# Our measure of bandwidth is itself uncertain, so a little room is always assumed.
_LEAST_HEADROOM = 1.04


@dataclass(frozen=True)
class Curve:
    """The measured cost of one pass over k tokens. It is not smooth, so nothing is fitted."""

    seconds: Mapping[int, float]

    def __call__(self, tokens: int) -> float:
        sizes = sorted(self.seconds)
        at = bisect_left(sizes, tokens)
        if at == len(sizes):
            return self.seconds[sizes[-1]] * tokens / sizes[-1]
        if at == 0 or sizes[at] == tokens:
            return self.seconds[sizes[at]]
        low, high = sizes[at - 1], sizes[at]
        slope = (self.seconds[high] - self.seconds[low]) / (high - low)
        return self.seconds[low] + slope * (tokens - low)


@dataclass(frozen=True)
class Objective:
    weights: Mapping[str, float]
    goal: Goal

    def seconds(self, shape: Shape) -> float:
        return mean_seconds(shape, self.weights, self.goal)


def worst_class(before: Shape, after: Shape) -> tuple[float, str]:
    """The smallest gain in request time, and the class that has it."""
    return min((before[name].seconds / after[name].seconds, name) for name in after)


@dataclass(frozen=True)
class CostModel:
    objective: Objective
    shape: Shape
    bytes_per_token: int
    bandwidth: float | None
    """Bytes a second from host memory; None when a GPU holds weights, as it is then no limit."""

    @property
    def bandwidth_share(self) -> float | None:
        """How near plain generation is to what memory can deliver."""
        fastest = min(filter(None, (each.token_seconds for each in self.shape.values())), default=0)
        return (
            self.bytes_per_token / fastest / self.bandwidth if self.bandwidth and fastest else None
        )

    def gain(self, card: Card, offer: Offer) -> float:
        if self.objective.goal == "memory":
            return offer.memory
        generating = offer.generating
        if self.bandwidth_share and not card.reads_less:
            generating = min(generating, max(_LEAST_HEADROOM, 1 / self.bandwidth_share))
        changed = {
            name: each._replace(
                first_token_seconds=each.first_token_seconds / offer.reading,
                token_seconds=each.token_seconds / generating,
            )
            for name, each in self.shape.items()
        }
        return self.objective.seconds(self.shape) / self.objective.seconds(changed)


def batch_overhead_tokens(curve: Curve, shape: Shape, micro_batch: int) -> float:
    """A pass's fixed cost in tokens' worth of time, from a small batch and the longest prompt."""
    longest = max(shape.values(), key=lambda each: each.read)
    large, small = min(micro_batch, longest.read), max(curve.seconds, default=0)
    if not small or large < 2 * small:
        # Then the prompt's own passes are the small batches, and a large one is the unknown.
        if not small or longest.read < 2 * micro_batch:
            return 0.0
        return curve(1) / (curve(small) / small)
    passes = -(-longest.read // micro_batch)
    # first token = passes * fixed + read * each, and curve(small) = fixed + small * each
    each = (longest.first_token_seconds - passes * curve(small)) / (longest.read - passes * small)
    each = max(each, 0.02 * longest.first_token_seconds / longest.read)
    return max(0.0, curve(small) / each - small)


def attention_share(curve: Curve, shape: Shape) -> float:
    """From how much slower the deep classes generate than the shallowest pass."""
    times = [each.token_seconds for each in shape.values() if each.token_seconds]
    return 1 - min([*times, *curve.seconds.values()]) / fmean(times) if times else 0.0
