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
    values: dict[str, Value]
    """The settings that cards own, by card id."""
    others: tuple[str, ...]
    """The flags that no card owns, which are passed on unchanged."""
    model: str | None
    context: int | None
    """The size of the whole KV cache, in tokens. 0 stands for the model's limit."""
    context_shares: int
    """How many slots the engine divides that context among."""
    limits_slots: bool


def read_flags(arguments: Sequence[str], build: Build) -> UserFlags:
    parsed = build.parse_flags(arguments)
    given: FlagValues = {}
    for flag, *words in parsed.options:
        earlier = given.pop(flag, None)  # The last mention wins, so it must come last.
        items = [earlier, *words] if build.flag_takes_list(flag) else words
        given[flag] = ",".join(filter(None, items)) or None
    values = _take_card_values(given, build)
    lists = [flag for flag in given if build.flag_takes_list(flag)]
    others = [word for each in parsed.options if each[0] in given.keys() - lists for word in each]
    others += [word for flag in lists for word in (flag, str(given[flag]))]
    shares = 1 if parsed.shares_context else int(values.get("slots", 1))
    return UserFlags(
        values, tuple(others), parsed.model, parsed.context, shares, parsed.limits_slots
    )


def read_variables(variables: Mapping[str, str], build: Build) -> dict[str, Value]:
    """An engine ignores a variable whose value it cannot use, and so do we."""
    values: dict[str, Value] = {}
    for name, text in variables.items():
        with contextlib.suppress(BadInput):
            values |= _take_card_values({name: text}, build)
    return values


def _take_card_values(given: FlagValues, build: Build) -> dict[str, Value]:
    """Remove from `given` whatever a card owns, and return it as the cards' values."""
    values = {}
    for card in all_cards().values():
        text = card.spelling_for(build).read(given) if build.kind in card.spellings else None
        if text is not None and (value := card.parse(text)) is not None:
            values[card.id] = value
    return values
