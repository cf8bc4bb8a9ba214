"""Turns the blocks of an experiment into a verdict, with an interval for each metric."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import Field

from inferenceos.measure.effect import idle_cards
from inferenceos.measure.pairing import require_same_requests
from inferenceos.measure.statistics import (
    FIRST_FULL_LOOK,
    LOOKS,
    MIN_CONFIRMED_GAIN,
    Interval,
    Outcome,
    decide,
    interval,
    weighted_mean,
)
from inferenceos.measure.trial import Figures, Trial, cost, figures_by_class
from inferenceos.options import Goal
from inferenceos.record import Record
from inferenceos.setup import Setup

# A setup, a class of requests or generation counts as slower if its gain is below this.
SLOWER_BELOW = 0.95
# A class is proven slower if it lost over 1% with 95% confidence. The timings cannot resolve a
# smaller loss.
_SLOWER_RISK, _RESOLUTION = 0.05, 0.99


class _Metric(NamedTuple):
    value_of: Callable[[Figures], float]
    more_is_better: bool


_GENERATION = "generation_tokens_per_second"
_METRICS = {
    "request_seconds": _Metric(lambda each: each.seconds, more_is_better=False),
    "first_token_seconds": _Metric(lambda each: each.first_token_seconds, more_is_better=False),
    "reading_tokens_per_second": _Metric(
        lambda each: each.prefill_tokens / each.first_token_seconds, more_is_better=True
    ),
    _GENERATION: _Metric(
        lambda each: each.token_seconds and 1 / each.token_seconds, more_is_better=True
    ),
}


class Block(NamedTuple):
    """One trial of each setup, on the same requests."""

    before: Trial
    after: Trial


class Contrast(Record):
    """One metric's 95% intervals over the blocks. A gain above 1 is always an improvement."""

    before: Interval
    after: Interval
    gain: Interval


class Comparison(Record):
    before: Setup
    after: Setup
    outcome: Outcome
    speedup: Interval
    """The gain on the tuning goal.

    Each bound holds with about 99% confidence over all the looks, so the interval is wider than the
    95% intervals in `metrics`.
    """
    ratios: tuple[float, ...]
    metrics: dict[str, Contrast]
    classes: dict[str, dict[str, Contrast]]
    slower_classes: tuple[str, ...]
    idle_cards: tuple[str, ...] = ()
    """The changed cards that had no effect, according to the engine's counters."""
    concurrency: int = 1
    is_partial: bool = False
    """Whether only a sample of the workload was timed, because `before` is very slow."""
    blocks: tuple[Block, ...] = Field((), exclude=True)

    @property
    def generation_loss(self) -> float | None:
        """The share of the generation speed that is lost, if that is enough to be a trade-off.

        Concurrent requests share the engine's speed, so only their total time is judged.
        """
        contrast = self.metrics.get(_GENERATION) if self.concurrency == 1 else None
        gain = contrast.gain.estimate if contrast else 1
        return 1 - gain if gain < SLOWER_BELOW else None


@dataclass(frozen=True)
class Criteria:
    """What decides an experiment."""

    weights: Mapping[str, float]
    goal: Goal
    minimum_gain: float = MIN_CONFIRMED_GAIN
    concurrency: int = 1
    stops_at_a_slower_class: bool = False
    """Set this if nobody can accept a trade-off, since more blocks would then be wasted."""


def conclude(
    blocks: Sequence[Block], criteria: Criteria, is_partial: bool = False
) -> Comparison | None:
    """Return the comparison, or None if more blocks are needed for a verdict."""
    weights, goal = criteria.weights, criteria.goal
    ratios = [block_gain(block, weights, goal) for block in blocks]
    if len(blocks) not in LOOKS:
        return None
    figure_pairs = [
        [figures_by_class(trial, lengths_from=block.before) for trial in block] for block in blocks
    ]
    class_gains = {
        name: interval(
            [old[name].seconds / new[name].seconds for old, new in figure_pairs], _SLOWER_RISK
        )
        for name in weights
    }
    proven_slower = [name for name, gain in class_gains.items() if gain.high < _RESOLUTION]
    maybe_slower = [name for name, gain in class_gains.items() if gain.estimate < SLOWER_BELOW]
    decision = decide(ratios, criteria.minimum_gain)
    stops_for_slower_class = (
        proven_slower and criteria.stops_at_a_slower_class and len(blocks) >= FIRST_FULL_LOOK
    )
    if decision is None and stops_for_slower_class:
        decision = "retained", interval(ratios, LOOKS[len(blocks)])
    if decision is None:
        return None
    comparison = Comparison(
        before=blocks[0].before.setup,
        after=blocks[0].after.setup,
        outcome=decision[0],
        speedup=decision[1],
        ratios=tuple(ratios),
        metrics=_contrasts(figure_pairs, weights) | _resource_contrasts(blocks, weights),
        classes={name: _contrasts(figure_pairs, {name: 1}) for name in weights},
        slower_classes=tuple(dict.fromkeys(proven_slower + maybe_slower)),
        idle_cards=idle_cards(*zip(*blocks, strict=True)),
        concurrency=criteria.concurrency,
        is_partial=is_partial,
        blocks=tuple(blocks),
    )
    # A winner may have a trade-off that is only noise. More blocks can settle that.
    is_in_doubt = (maybe_slower and not proven_slower) or (
        comparison.generation_loss and comparison.metrics[_GENERATION].gain.high >= _RESOLUTION
    )
    if comparison.outcome == "improved" and is_in_doubt and len(blocks) < max(LOOKS):
        return None
    return comparison


def _resource_contrasts(
    blocks: Sequence[Block], weights: Mapping[str, float]
) -> dict[str, Contrast]:
    """Compare the memory and the energy, if every trial has a reading of them."""
    contrasts = {}
    peaks = [[trial.memory_bytes or 0 for trial in block] for block in blocks]
    if all(map(all, peaks)):
        contrasts["peak_memory_bytes"] = _contrast(peaks, more_is_better=False)
    if all(trial.watts for block in blocks for trial in block):
        joules = [
            [
                cost(each, figures_by_class(each, lengths_from=block.before), weights, "energy")
                for each in block
            ]
            for block in blocks
        ]
        contrasts["joules"] = _contrast(joules, more_is_better=False)
    return contrasts


def block_gain(block: Block, weights: Mapping[str, float], goal: Goal) -> float:
    require_same_requests(*block)
    old, new = (
        cost(each, figures_by_class(each, lengths_from=block.before), weights, goal)
        for each in block
    )
    return old / new


def _contrasts(
    figure_pairs: Sequence[Sequence[Mapping[str, Figures]]], weights: Mapping[str, float]
) -> dict[str, Contrast]:
    contrasts = {}
    for metric, (value_of, more_is_better) in _METRICS.items():
        # One-token answers have no decode speed.
        names = [
            n
            for n in weights
            if all(value_of(side[n]) > 0 for pair in figure_pairs for side in pair)
        ]
        if names:
            pairs = [
                [
                    weighted_mean({name: value_of(side[name]) for name in names}, weights)
                    for side in pair
                ]
                for pair in figure_pairs
            ]
            contrasts[metric] = _contrast(pairs, more_is_better)
    return contrasts


def _contrast(pairs: Sequence[Sequence[float]], more_is_better: bool) -> Contrast:
    return Contrast(
        before=interval([old for old, _ in pairs]),
        after=interval([new for _, new in pairs]),
        gain=interval([new / old if more_is_better else old / new for old, new in pairs]),
    )
