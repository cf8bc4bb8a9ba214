"""The changes that the cards offer in one situation, less those that cannot be made."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from inferenceos.cards import Card, ChosenBy, Offer, Situation, all_cards, supported_part
from inferenceos.cards import card_named as named
from inferenceos.errors import Unsupported
from inferenceos.setup import ENGINE, Changes, Setup


class Option(NamedTuple):
    card: Card
    offer: Offer
    setup: Setup

    def changes(self, situation: Situation) -> Changes:
        return self.setup.changes_from(situation.setup)


def options(
    situation: Situation,
    skipped: Collection[str],
    chosen_by: ChosenBy,
    skip: Callable[[str, str], None],
) -> Iterator[Option]:
    """`skip` hears of each card that is passed over, and why."""
    for card in all_cards().values():
        if card.chosen_by != chosen_by:
            continue
        if card.id in skipped:
            skip(card.id, "--skip")
        elif flag := _held_by_user(card, situation):
            skip(card.id, f"your own {flag} sets it")
        elif not card.applies(situation):
            skip(card.id, f"needs {card.requires}")
        else:
            yield from _offered(card, situation, skipped, skip)


def _offered(
    card: Card, situation: Situation, skipped: Collection[str], skip: Callable[[str, str], None]
) -> Iterator[Option]:
    reason: str | None = "it already has its best-known value"
    for offer in card.offers(situation):
        try:
            setup = applied(situation, {**offer.together, card.id: offer.value})
        except Unsupported as error:
            reason = reason and str(error)
            continue
        if blocked := set(skipped) & setup.changes_from(situation.setup).keys():
            reason = reason and f"needs {', '.join(blocked)}, which is skipped"
        elif setup != situation.setup:
            reason = None
            yield Option(card, offer, setup)
    if reason:
        skip(card.id, reason)


def applied(situation: Situation, changes: Changes) -> Setup:
    """Raises Unsupported if the build lacks one of the changes, or two cards conflict."""
    wanted = situation.setup.changed(changes)
    build = next(build for build in situation.builds if build.program == wanted.engine)
    setup, lacking = supported_part(wanted, build)
    if refused := lacking.keys() & changes.keys():
        raise Unsupported(lacking[refused.pop()])
    if ENGINE in changes and (flag := _foreign_flag(situation, setup)):
        raise Unsupported(f"the build {build.name} has no {flag}")
    for card_id, _ in setup.settings:
        for other, value in named(card_id).conflicts_with.items():
            if setup.get(other) == value:
                raise Unsupported(f"{card_id} conflicts with {other}={value}")
    return setup


def _foreign_flag(situation: Situation, setup: Setup) -> str | None:
    build = next(build for build in situation.builds if build.program == setup.engine)
    flags = (word for word in setup.flags if situation.build.values_of(word) is not None)
    return next((flag for flag in flags if build.values_of(flag) is None), None)


def _held_by_user(card: Card, situation: Situation) -> str | None:
    """A flag of the user's that the card owns but could not read stays as they wrote it."""
    spelling = card.spellings.get(situation.build.kind)
    return next((f for f in situation.setup.flags if spelling and f in spelling.flags), None)


def without_speculation(setup: Setup) -> Setup:
    simulated = (card.id for card in all_cards().values() if card.chosen_by == ChosenBy.SIMULATION)
    return setup.changed(dict.fromkeys(simulated))
