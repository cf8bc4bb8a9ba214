"""The cost model: where a request's time goes, and what a change could gain."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from inferenceos.cards import Card, Offer
from inferenceos.measure.trial import Figures, mean_seconds
from inferenceos.options import Goal

ClassTimings = Mapping[str, Figures]
"""A setup's times and token counts, for each class of the workload."""

CURVE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# The measured bandwidth is uncertain, so decode is always assumed to have this much headroom.
_MIN_HEADROOM = 1.04
_GENERATION_WEIGHT = 4


@dataclass(frozen=True)
class Curve:
    """The seconds for one forward pass, by batch size.

    The measurements are not smooth, so they are interpolated and no formula is fitted.
    """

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

    def seconds(self, timings: ClassTimings) -> float:
        return mean_seconds(timings, self.weights, self.goal)


def worst_class(before: ClassTimings, after: ClassTimings) -> tuple[float, str]:
    """Return the smallest gain in request time, and the name of the class that has it."""
    return min((before[name].seconds / after[name].seconds, name) for name in after)


def generation_gain(before: ClassTimings, after: ClassTimings) -> float:
    ratios = [
        before[name].token_seconds / each.token_seconds
        for name, each in after.items()
        if each.token_seconds and before[name].token_seconds
    ]
    return geometric_mean(ratios or [1])


def generation_penalty(gain: float, allowed_loss: float = 0) -> float:
    """Return the factor by which a setup's cost is raised if its gain in generation is under 1.

    Confirmation treats such a loss as a trade-off. One trial is too noisy to rule a setup out, so
    the search only prefers those that keep their generation speed.
    """
    return max(1.0, (1 - allowed_loss) / gain) ** _GENERATION_WEIGHT


@dataclass(frozen=True)
class CostModel:
    objective: Objective
    timings: ClassTimings
    bytes_per_token: int
    bandwidth: float | None
    """The host's memory bandwidth in bytes a second, or None if a GPU holds weights."""

    @property
    def bandwidth_share(self) -> float | None:
        """The share of the memory bandwidth that decode uses without speculation."""
        fastest = min(
            filter(None, (each.token_seconds for each in self.timings.values())), default=0
        )
        return (
            self.bytes_per_token / fastest / self.bandwidth if self.bandwidth and fastest else None
        )

    def gain(self, card: Card, offer: Offer) -> float:
        """Predict the gain on the goal if the card takes the offered value."""
        if self.objective.goal == "memory":
            return offer.memory
        decode_gain = offer.decode
        if self.bandwidth_share and not card.can_beat_bandwidth_limit:
            decode_gain = min(decode_gain, max(_MIN_HEADROOM, 1 / self.bandwidth_share))
        changed = {
            name: each._replace(
                first_token_seconds=each.first_token_seconds / offer.prefill,
                token_seconds=each.token_seconds / decode_gain,
            )
            for name, each in self.timings.items()
        }
        return self.objective.seconds(self.timings) / self.objective.seconds(changed)


def batch_overhead_tokens(curve: Curve, timings: ClassTimings, micro_batch: int) -> float:
    """Estimate the fixed cost of a forward pass, as the number of tokens that take as long.

    It compares two timings: a small batch (the curve's largest) and the longest prompt's prefill.
    """
    longest = max(timings.values(), key=lambda each: each.prefill_tokens)
    large, small = min(micro_batch, longest.prefill_tokens), max(curve.seconds, default=0)
    if not small or large < 2 * small:
        # The prompt's ubatches are too close in size to the curve's batch to compare the two.
        if not small or longest.prefill_tokens < 2 * micro_batch:
            return 0.0
        return curve(1) / (curve(small) / small)
    passes = -(-longest.prefill_tokens // micro_batch)
    # Solve these two equations for the cost per token:
    #   time to first token = passes * fixed + prefill_tokens * per_token
    #   curve(small) = fixed + small * per_token
    extra_seconds = longest.first_token_seconds - passes * curve(small)
    per_token = extra_seconds / (longest.prefill_tokens - passes * small)
    # Noise could make it zero or negative.
    per_token = max(per_token, 0.02 * longest.first_token_seconds / longest.prefill_tokens)
    return max(0.0, curve(small) / per_token - small)


def attention_share(curve: Curve, timings: ClassTimings) -> float:
    """Estimate attention's share of decode time, by comparing the mean pass with the fastest.

    The fastest pass has the shortest context, and so spends the least on attention.
    """
    times = [each.token_seconds for each in timings.values() if each.token_seconds]
    return 1 - min([*times, *curve.seconds.values()]) / fmean(times) if times else 0.0
