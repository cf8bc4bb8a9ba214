"""Lists the changes that the cards offer in a situation, and that can be applied there."""

from collections.abc import Collection
from typing import NamedTuple

from inferenceos.cards import (
    Card,
    ChosenBy,
    Offer,
    Situation,
    all_cards,
    card_named,
    supported_part,
)
from inferenceos.engines import build_for
from inferenceos.errors import Unsupported
from inferenceos.setup import ENGINE, Changes, Setup


class OfferedChange(NamedTuple):
    card: Card
    offer: Offer
    setup: Setup
    """The situation's setup with the change applied."""


class Offered(NamedTuple):
    changes: list[OfferedChange]
    passed_over: dict[str, str]
    """The reason why each remaining card has nothing to try, by card id."""


def offered_changes(situation: Situation, skipped: Collection[str], chosen_by: ChosenBy) -> Offered:
    offered = Offered([], {})
    for card in all_cards().values():
        if card.chosen_by != chosen_by:
            continue
        if card.id in skipped:
            offered.passed_over[card.id] = "--skip"
        elif flag := _users_flag_for(card, situation):
            offered.passed_over[card.id] = f"your own {flag} sets it"
        elif not card.applies(situation):
            offered.passed_over[card.id] = f"needs {card.requires}"
        else:
            changes, obstacle = _possible_offers(card, situation, skipped)
            offered.changes.extend(changes)
            offered.passed_over.update({} if changes else {card.id: obstacle})
    return offered


def _possible_offers(
    card: Card, situation: Situation, skipped: Collection[str]
) -> tuple[list[OfferedChange], str]:
    """Return the offers that can be applied, and a reason to show if there are none."""
    changes, obstacle = [], "it has no better value to try"
    for offer in card.offers(situation):
        # A switch of engine can bring other changes with it, such as repacking. If --skip names one
        # of those, the engine is tried without it. Any other offer of a skipped card is refused.
        together = {
            k: v for k, v in offer.together.items() if card.id != ENGINE or k not in skipped
        }
        try:
            setup = applied(situation, {**together, card.id: offer.value})
        except Unsupported as error:
            obstacle = str(error)
            continue
        if blocked := set(skipped) & setup.changes_from(situation.setup).keys():
            obstacle = f"needs {', '.join(blocked)}, which is skipped"
        elif setup != situation.setup:
            changes.append(OfferedChange(card, offer, setup))
    return changes, obstacle


def applied(situation: Situation, changes: Changes) -> Setup:
    """Return the situation's setup with the changes applied.

    Raise Unsupported if the build lacks one of the changes, or if two cards conflict.
    """
    wanted = situation.setup.changed(changes)
    build = build_for(wanted, situation.builds)
    setup, lacking = supported_part(wanted, build)
    if refused := lacking.keys() & changes.keys():
        raise Unsupported(lacking[refused.pop()])
    if ENGINE in changes and (flag := build.unknown_flag(setup.flags)):
        raise Unsupported(f"the build {build.name} has no {flag}")
    for card_id, _ in setup.settings:
        for other, value in card_named(card_id).conflicts_with.items():
            if setup.get(other) == value:
                raise Unsupported(f"{card_id} conflicts with {other}={value}")
    return setup


def _users_flag_for(card: Card, situation: Situation) -> str | None:
    """Return a user's flag that belongs to the card but whose value the card could not parse.

    Such a flag is passed on as written, so the card must not set it again.
    """
    spelling = card.spellings.get(situation.build.kind)
    return next((f for f in situation.setup.flags if spelling and f in spelling.flags), None)


def without_speculation(setup: Setup) -> Setup:
    simulated = (card.id for card in all_cards().values() if card.chosen_by == ChosenBy.SIMULATION)
    return setup.changed(dict.fromkeys(simulated))
