"""Finds the cards' values in the user's own flags and environment variables."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from inferenceos.cards._registry import all_cards
from inferenceos.cards._spelling import FlagValues
from inferenceos.engines import Build
from inferenceos.errors import BadInput
from inferenceos.setup import Value


@dataclass(frozen=True)
class UserFlags:
    """The user's flags, divided into card values and the rest."""

    values: dict[str, Value]
    """The values of the flags that belong to a card, by card id."""
    others: tuple[str, ...]
    """The flags that no card owns, which are passed on unchanged."""
    model: str | None
    context: int | None
    """The size of the whole KV cache, in tokens. 0 stands for the model's limit."""
    slots_dividing_context: int
    """The number of slots among which the engine divides that context."""
    caps_slot_context: bool
    """Whether another flag caps each slot's context, so that its size is known only after a
    load.
    """


def read_flags(arguments: Sequence[str], build: Build) -> UserFlags:
    parsed = build.parse_flags(arguments)
    given: FlagValues = {}
    for flag, *words in parsed.options:
        # Re-insert a repeated flag at the end, because the last occurrence wins.
        earlier = given.pop(flag, None)
        items = [earlier, *words] if build.flag_takes_list(flag) else words
        given[flag] = ",".join(filter(None, items)) or None
    values = _take_card_values(given, build)
    list_flags = [flag for flag in given if build.flag_takes_list(flag)]
    others = [
        word
        for option in parsed.options
        if option[0] in given.keys() - list_flags
        for word in option
    ]
    others += [word for flag in list_flags for word in (flag, str(given[flag]))]
    shares = 1 if parsed.shares_context else int(values.get("slots", 1))
    return UserFlags(
        values, tuple(others), parsed.model, parsed.context, shares, parsed.caps_slot_context
    )


def read_variables(variables: Mapping[str, str], build: Build) -> dict[str, Value]:
    """Return the card values that these variables set. Skip invalid ones, as the engine does."""
    values: dict[str, Value] = {}
    for name, text in variables.items():
        with contextlib.suppress(BadInput):
            values |= _take_card_values({name: text}, build)
    return values


def _take_card_values(given: FlagValues, build: Build) -> dict[str, Value]:
    """Remove the cards' flags from `given`, and return their values by card id."""
    values = {}
    for card in all_cards().values():
        text = card.spelling_for(build).read(given) if build.kind in card.spellings else None
        if text is not None and (value := card.parse(text)) is not None:
            values[card.id] = value
    return values
