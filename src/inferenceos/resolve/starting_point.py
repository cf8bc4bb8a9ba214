"""Chooses the setup that a measuring command starts from."""

from dataclasses import dataclass

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build
from inferenceos.options import Timeouts
from inferenceos.resolve.given import Given
from inferenceos.resolve.runnable import is_for_another_kind, runnable_setup
from inferenceos.resolve.saved import InUse, digest_if_tuned, setup_for_model, setup_in_use
from inferenceos.resolve.users_setup import Context, users_context, users_setup
from inferenceos.setup import Setup
from inferenceos.store import ContextSource, Store


@dataclass(frozen=True)
class StartingPoint:
    setup: Setup
    builds: list[Build]
    """The usable builds, starting with the one that `setup` runs on."""
    users_own: Setup
    """The setup that the user has without InferenceOS."""
    context_source: ContextSource | None
    in_use: InUse | None


def setup_in_use_if_no_model_named(given: Given, store: Store, dialogue: Dialogue) -> InUse | None:
    """Return what `inferenceos start` would serve, if the user named no model and no flags.

    It is always None in a tune, which never takes its model from the last tune.
    """
    if not given.supplying_tune or given.request.flags:
        return None
    return setup_for_model(store, given.model, given.request, given.builds, given.cache, dialogue)


def starting_point(
    given: Given,
    workload: str,
    implied_setup: InUse | None,
    store: Store,
    timeouts: Timeouts | None,
    dialogue: Dialogue,
    saved_beats_flags: bool,
) -> StartingPoint:
    """Choose between the setup in use and the user's own.

    A tune sets `saved_beats_flags`, and so starts from the saved setup. Other commands start from
    the user's flags, if any. `implied_setup` comes from `setup_in_use_if_no_model_named`.
    """
    digest = digest_if_tuned(given.model, store, given.cache)
    context_from = implied_setup or (
        _setup_supplying_context(given, store, digest, workload) if digest else None
    )
    context = _context(given, context_from, timeouts, dialogue)
    in_use = implied_setup or (
        _in_use_at(context.tokens, store, digest, workload, dialogue) if digest else None
    )
    start = users_own = users_setup(given, context.tokens, timeouts, dialogue)
    builds = given.builds
    starts_from_users_flags = given.request.flags and not saved_beats_flags
    if (
        in_use
        and (in_use.is_customised or implied_setup)
        and not starts_from_users_flags
        and not is_for_another_kind(in_use.setup, given, dialogue)
    ):
        start, builds = _continue_from(in_use, users_own, given, dialogue)
        if users_own.engine == start.engine:  # Flags from an earlier tune are still the user's.
            users_own = users_own.with_flags(start.flags)
    return StartingPoint(start, builds, users_own, context.source, in_use)


def _in_use_at(
    context: int, store: Store, digest: str, workload: str, dialogue: Dialogue
) -> InUse | None:
    """Return the setup in use at this context size. Say so if only another size has one."""
    if in_use := setup_in_use(store, digest, context, workload):
        return in_use
    if (other := setup_in_use(store, digest, None, workload)) and other.saved:
        dialogue.say(
            f"The saved setup is for a context of {other.tune.context}, so it is not used here. "
            f"To start from it, pass --context {other.tune.context}."
        )
    return None


def _setup_supplying_context(
    given: Given, store: Store, digest: str, workload: str
) -> InUse | None:
    """Return the setup in use if this command should reuse its context size, or else None.

    A tune with no flags keeps the user's earlier flags, so it also keeps the context size that
    those flags set. With --context, only a setup of that size can be found.
    """
    request = given.request
    found = None if request.flags else setup_in_use(store, digest, request.context, workload)
    if not (found and found.is_customised and found.tune.manifest == given.model.manifest):
        return None
    return found if request.context or found.tune.context_source == "flags" else None


def _context(
    given: Given, context_from: InUse | None, timeouts: Timeouts | None, dialogue: Dialogue
) -> Context:
    """Take the context size from `context_from`, or else from the user's options or the default.

    If the last tune supplied the model, its size replaces the default, except for an Ollama model.
    """
    request, model, last_tune = given.request, given.model, given.supplying_tune
    if context_from:
        source = context_from.tune.context_source or "option"
        return Context(context_from.tune.context, "option" if request.context else source)
    if last_tune and not (request.context or request.flags or model.is_from_ollama):
        # This workload has no tune yet. Use the last tune's context size, since a file from
        # `start --record` was probably made at that size.
        return Context(
            model.context_for(min(last_tune.context, model.context_limit or last_tune.context)),
            "option",
        )
    return users_context(given, timeouts, dialogue)


def _continue_from(
    in_use: InUse, users_own: Setup, given: Given, dialogue: Dialogue
) -> tuple[Setup, list[Build]]:
    """Return the setup in use, and its builds.

    `--gpu` replaces the saved GPU. If the user gives any flags, the saved flags are dropped,
    and the new flags that no card owns take their place. A flag that a card owns, such as `-t`, is
    not applied here: the race tries it as a candidate.
    """
    request, saved, stored = given.request, in_use.saved_for_engine, in_use.setup
    stored = stored.with_flags(users_own.flags) if request.flags or request.rpc else stored
    stored = stored if request.gpu is None else stored.changed({"gpu": request.gpu})
    start, builds = runnable_setup(
        stored, saved, given.model, given.builds, request.engines, given.cache, dialogue
    )
    if unknown := builds[0].unknown_flag(users_own.flags):
        dialogue.say(
            f"The saved setup runs on {builds[0].name}, which cannot take {unknown}, so the tune "
            "starts from your flags."
        )
        return users_own, given.builds
    if in_use.setup.flags and stored.flags != in_use.setup.flags:
        old_flags = " ".join(in_use.setup.flags)
        dialogue.say(f"Your flags replace the saved ones, which were: {old_flags}")
    if saved:
        dialogue.say(f"Starting from the setup saved on {saved.saved_at:%Y-%m-%d}.")
    return start, builds
