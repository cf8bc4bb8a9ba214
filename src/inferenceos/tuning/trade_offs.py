"""Describes what a setup loses, although it is faster overall."""

from collections.abc import Iterator
from statistics import geometric_mean

from inferenceos.measure.comparison import SLOWER_BELOW, Comparison
from inferenceos.measure.trial import figures
from inferenceos.measure.workloads.shapes import requests_text
from inferenceos.prediction.pass_cost import PassCost, tally_of_counters
from inferenceos.tuning.search import SearchResult


def trade_offs_in(
    comparison: Comparison, against: str, search_result: SearchResult
) -> Iterator[str]:
    """Yield a phrase for each loss. `against` names the setup that was compared with."""
    for name in comparison.slower_classes:
        gain = comparison.classes[name]["request_seconds"].gain.estimate
        yield f"{requests_text(name)} take {1 / gain - 1:.0%} longer than with {against}"
    if loss := comparison.generation_loss:
        yield f"generation is {loss:.0%} slower than with {against}"
    yield from _losses_from_rejected_drafts(comparison, against, search_result)


def _losses_from_rejected_drafts(
    comparison: Comparison, against: str, search_result: SearchResult
) -> Iterator[str]:
    """Find slower classes from the engine's draft counters, since noisy timings can hide them.

    A class's predicted gain is its gain from speculation, times the gain from all other changes.
    """
    cost = search_result.pass_cost
    if not (cost and cost.curve.seconds):
        return
    from_drafts = {name: _gain_from_drafts(comparison, name, cost) for name in comparison.classes}
    # There are two estimates of the other changes' gain: the search's, and this comparison's total
    # divided by the gain from speculation. The lower one is the safer.
    implied_gain = comparison.speedup.estimate / geometric_mean(from_drafts.values())
    from_other_changes = min(search_result.gain_from_race, max(1.0, implied_gain))
    for name in comparison.classes:
        gain = from_drafts[name] * from_other_changes
        timings_allow_a_loss = comparison.classes[name]["request_seconds"].gain.low < SLOWER_BELOW
        if gain < SLOWER_BELOW and timings_allow_a_loss and name not in comparison.slower_classes:
            yield (
                f"{requests_text(name)} take {1 / gain - 1:.0%} longer than with {against} "
                "(predicted from the engine's draft counters)"
            )


def _gain_from_drafts(comparison: Comparison, class_name: str, cost: PassCost) -> float:
    """Predict one class's gain from only the numbers of drafted and accepted tokens."""
    old = [reply for block in comparison.blocks for reply in block.before.replies[class_name]]
    new = [reply for block in comparison.blocks for reply in block.after.replies[class_name]]
    timings = figures(old)
    before = cost.figures(timings, tally_of_counters(old, comparison.before))
    after = cost.figures(timings, tally_of_counters(new, comparison.after))
    return before.seconds / after.seconds
