"""Finds the context and the settings that the user has without InferenceOS."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

from inferenceos.cards import launch_for, read_variables
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build, Launch, Loaded
from inferenceos.engines.installed import known_builds
from inferenceos.engines.ollama.build import OllamaBuild
from inferenceos.engines.ollama.users_settings import configured_context
from inferenceos.errors import BadInput, EngineFailure
from inferenceos.models import Model
from inferenceos.models.model import DEFAULT_CONTEXT
from inferenceos.resolve.given import Given
from inferenceos.settings import Settings
from inferenceos.setup import Setup, Value, changes_text
from inferenceos.store import ContextSource

_LEAST_CONTEXT = 256


class Context(NamedTuple):
    tokens: int
    """For each request."""
    source: ContextSource


def named_context(given: Given, model: Model) -> Context | None:
    """The context that --context or -c asks for, which the engine may not be able to give."""
    flags = given.flags
    whole = model.context_limit if flags.context == 0 else flags.context
    in_flags = whole and whole // flags.context_shares
    if given.context and in_flags and given.context != in_flags:
        raise BadInput(f"--context is {given.context}, but -c gives {in_flags}. Give only one.")
    if given.context:
        return Context(given.context, "option")
    return None if in_flags is None else Context(in_flags, "flags")


def users_context(
    given: Given, model: Model, settings: Settings, dialogue: Dialogue, may_load: bool = True
) -> Context:
    named = named_context(given, model)
    too_large = named and named.tokens > (model.context_limit or named.tokens)
    # Only the engine knows its default, what fits in memory, and what rotary scaling allows.
    if given.has_flags and (not named or too_large or given.flags.caps_slots):
        tokens = _context_of_flags(given, model, named, settings, dialogue, may_load)
        if tokens and tokens >= (given.context or 0):
            dialogue.say(f"Your flags give each request a context of {tokens} tokens.")
            return Context(tokens, named.source if named else "flags")
    if named and (too_large or named.tokens < _LEAST_CONTEXT):
        raise BadInput(
            f"A context of {named.tokens} is outside this model's range, {_LEAST_CONTEXT} to "
            f"{model.context_limit}."
        )
    if named:
        return named
    if model.manifest:
        return Context(ollama_context(model, given.builds, settings), "ollama")
    return Context(model.context_for(None), "default")


def _context_of_flags(
    given: Given,
    model: Model,
    named: Context | None,
    settings: Settings,
    dialogue: Dialogue,
    may_load: bool,
) -> int | None:
    """None if the flags do not load."""
    asked, build = named.tokens if named else 0, given.builds[0]
    if not may_load:
        return asked or (model.context_limit or 0) // given.flags.context_shares
    dialogue.status("Loading the model to see what context your flags give")
    setup = Setup(engine=build.program, context=asked, flags=given.flags.others)
    launch = launch_for(setup.changed(given.flags.values), build, model, asked)
    tokens = _read_back(build, launch, settings).context
    return min(tokens, asked) if tokens and asked else tokens


def ollama_context(model: Model, builds: list[Build], settings: Settings) -> int:
    """Ollama takes it from the Modelfile, else from its variables, else from the GPU's memory."""
    if not (tokens := configured_context(model)):
        ollamas = [build for build in builds if isinstance(build, OllamaBuild)]
        ollama = next(iter(ollamas or known_builds(settings, Dialogue(), "ollama")), None)
        tokens = ollama.default_context() if isinstance(ollama, OllamaBuild) else None
    tokens = max(tokens or DEFAULT_CONTEXT, _LEAST_CONTEXT)
    return min(tokens, model.context_limit or tokens)


def users_setup(
    given: Given,
    build: Build,
    model: Model,
    context: int,
    settings: Settings,
    dialogue: Dialogue,
    may_load: bool = True,
) -> Setup:
    setup = Setup(engine=build.program, context=context, flags=given.flags.others)
    if isinstance(build, OllamaBuild):
        launch = Launch(model, context) if may_load else None
        if values := _ollama_values(build, launch, settings):
            dialogue.say(f"Your OLLAMA_* variables set {changes_text(values)}.")
        setup = setup.changed(values)
    return setup.changed(given.flags.values)


def _ollama_values(
    build: OllamaBuild, launch: Launch | None, settings: Settings
) -> dict[str, Value]:
    values = read_variables(build.users_variables, build)
    # Ollama ignores the cache type without flash attention, which it turns on for some models.
    quantised = values.get("flash_attention", True)
    if "kv_type" in values and "flash_attention" not in values and launch:
        loaded = _read_back(build, replace(launch, environment=build.users_variables), settings)
        quantised = loaded.cache_types != ("f16", "f16")
    return {key: value for key, value in values.items() if quantised or key != "kv_type"}


def _read_back(build: Build, launch: Launch, settings: Settings) -> Loaded:
    """A setup that does not load is reported later, by its first trial."""
    with contextlib.suppress(EngineFailure), build.serve(launch, settings.timeouts) as server:
        return server.loaded
    return Loaded()
