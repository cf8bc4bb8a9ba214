"""Translates a setup into an engine's flags, and checks that the engine applied them."""

from inferenceos.cards._layout import PLACING_CARDS, placement_mismatch
from inferenceos.cards._registry import all_cards, card_named
from inferenceos.engines import Build, Launch, Loaded
from inferenceos.errors import BadInput, EngineFailure, InferenceOSError, Unsupported
from inferenceos.models import Model
from inferenceos.models.memory import CELL_PADDING
from inferenceos.setup import Setup


def launch_for(setup: Setup, build: Build, model: Model, context: int) -> Launch:
    if setup.context != context:
        raise BadInput(f"That setup has a context of {setup.context}, not the {context} asked for.")
    options: dict[str, str | None] = {}
    # Unset the cards' variables, so that an inherited value cannot silently change the setup.
    environment: dict[str, str | None] = {
        name: None
        for card in all_cards().values()
        if build.kind in card.spellings and not card.spelling_for(build).inherits
        for name in card.spelling_for(build).variables
    }
    for card_id, value in setup.settings:
        spelling = card_named(card_id).spelling_for(build)
        written = spelling.write(value, build)
        if undeclared := {*written.options, *written.environment} - {
            *spelling.flags,
            *spelling.variables,
        }:
            raise InferenceOSError(f"The card {card_id} wrote undeclared {', '.join(undeclared)}.")
        for flag, text in written.options.items():
            options[flag] = (
                f"{options[flag]},{text}"
                if flag in options and build.flag_takes_list(flag)
                else text
            )
        environment.update(written.environment)
    return Launch(model, context, options, environment, setup.flags)


def supported_part(setup: Setup, build: Build) -> tuple[Setup, dict[str, str]]:
    """Return the setup without the settings that this build lacks, and the reason for each."""
    lacking = {}
    for card_id, value in setup.settings:
        try:
            card_named(card_id).spelling_for(build).write(value, build)
        except Unsupported as error:
            lacking[card_id] = str(error)
    return setup.changed({"engine": build.program, **dict.fromkeys(lacking)}), lacking


def check_effect(setup: Setup, model: Model, loaded: Loaded, trusted: Setup | None = None) -> None:
    """Raise EngineFailure unless the engine's report matches the setup.

    A value that is the same in `trusted`, such as the user's starting setup, is not checked.
    """
    if loaded.context is not None and not 0 <= loaded.context - setup.context < CELL_PADDING:
        raise EngineFailure(f"The engine gave a context of {loaded.context}, not {setup.context}.")
    placed_by_us = trusted is None or any(
        setup.get(key) != trusted.get(key) for key in PLACING_CARDS
    )
    if placed_by_us and (problem := placement_mismatch(setup, model, loaded)):
        raise EngineFailure(problem)
    for card_id, value in setup.settings:
        users_own = trusted is not None and trusted.get(card_id) == value
        if not users_own and card_named(card_id).took_effect(value, loaded) is False:
            raise EngineFailure(
                " ".join([f"{card_id}={value} did not take effect.", *loaded.complaints])
            )
