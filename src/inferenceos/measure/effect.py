"""Finds the changes that had no effect, according to the engine's own counters."""

from collections.abc import Sequence

from inferenceos.cards import Counters, card_named
from inferenceos.measure.trial import Trial


def idle_cards(before: Sequence[Trial], after: Sequence[Trial]) -> tuple[str, ...]:
    """Return the changed cards that did no work on these requests, and so caused no gain.

    Confirmation undoes the cards that are listed. A reset to the engine's default is harmless even
    if it did nothing, so it is listed only if no change did any work.
    """
    old, new = before[0].setup, after[0].setup
    counters = _counters(before), _counters(after)
    changes = new.changes_from(old)
    idle = [
        key for key in changes if card_named(key).did_nothing(old.get(key), changes[key], *counters)
    ]
    return tuple(key for key in idle if changes[key] is not None or len(idle) == len(changes))


def had_no_effect(before: Trial, after: Trial) -> bool:
    """Return whether the setups differ and none of the changes did any work."""
    return len(idle_cards([before], [after])) == len(after.setup.changes_from(before.setup)) > 0


def _counters(trials: Sequence[Trial]) -> Counters:
    replies = [reply for trial in trials for each in trial.replies.values() for reply in each]
    return Counters(
        cached_tokens=sum(reply.cached_tokens for reply in replies),
        accepted_drafts=sum(reply.accepted for reply in replies),
    )
