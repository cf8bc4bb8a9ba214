"""Finds changes that the engine's own counters show to have done nothing."""

from collections.abc import Sequence

from inferenceos.cards import Counters, card_named
from inferenceos.measure.trial import Trial

NO_EFFECT = "it had no effect"


def idle_cards(before: Sequence[Trial], after: Sequence[Trial]) -> tuple[str, ...]:
    """The changed cards that did no work on these requests, so that any gain is not theirs."""
    old, new = before[0].setup, after[0].setup
    counters = _counters(before), _counters(after)
    return tuple(
        card_id
        for card_id, value in new.changes_from(old).items()
        if card_named(card_id).was_idle(old.get(card_id), value, *counters)
    )


def _counters(trials: Sequence[Trial]) -> Counters:
    replies = [reply for trial in trials for each in trial.replies.values() for reply in each]
    return Counters(
        cached_tokens=sum(reply.cached_tokens for reply in replies),
        accepted_drafts=sum(reply.accepted for reply in replies),
    )
