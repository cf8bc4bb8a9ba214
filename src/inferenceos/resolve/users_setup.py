"""Finds the context and the settings that the user has without InferenceOS.

Some of these are known only after loading the model. A caller that must not load it passes None for
`timeouts`, and gets the most likely value.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from inferenceos.cards import launch_for, read_variables
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build, Launch, Loaded
from inferenceos.engines.installed import modelfile_build
from inferenceos.errors import BadInput, EngineFailure
from inferenceos.models import Model
from inferenceos.models.model import DEFAULT_CONTEXT
from inferenceos.options import Timeouts
from inferenceos.resolve.given import Given
from inferenceos.setup import Setup, Value, changes_text
from inferenceos.store import ContextSource

_MIN_CONTEXT = 256


class Context(NamedTuple):
    tokens: int
    """The context size of each request."""
    source: ContextSource


def named_context(given: Given) -> Context | None:
    """Return the context that --context or -c asks for. The engine may not be able to give it."""
    flags, option = given.flags, given.request.context
    total_tokens = given.model.context_limit if flags.context == 0 else flags.context
    in_flags = total_tokens and total_tokens // flags.slots_dividing_context
    if option and in_flags and option != in_flags:
        raise BadInput(f"--context is {option}, but -c gives {in_flags}. Give only one.")
    if option:
        return Context(option, "option")
    return None if in_flags is None else Context(in_flags, "flags")


def users_context(given: Given, timeouts: Timeouts | None, dialogue: Dialogue) -> Context:
    model, named = given.model, named_context(given)
    too_large = named and named.tokens > (model.context_limit or named.tokens)
    is_up_to_engine = not named and not model.is_from_ollama
    # Only the engine knows its default, what fits in memory, and what RoPE scaling allows.
    if given.request.flags and (is_up_to_engine or too_large or given.flags.caps_slot_context):
        tokens = _context_of_flags(given, named.tokens if named else 0, timeouts, dialogue)
        if tokens and tokens >= (given.request.context or 0):
            dialogue.say(f"Your flags give each request a context of {tokens} tokens.")
            return Context(tokens, named.source if named else "flags")
    if named and (too_large or named.tokens < _MIN_CONTEXT):
        raise BadInput(
            f"A context of {named.tokens} is outside this model's range, {_MIN_CONTEXT} to "
            f"{model.context_limit}."
        )
    if named:
        return named
    if model.is_from_ollama:
        return Context(ollama_context(model, given.builds, given.cache), "ollama")
    return Context(model.context_for(None), "default")


def _context_of_flags(
    given: Given, asked: int, timeouts: Timeouts | None, dialogue: Dialogue
) -> int | None:
    """Return the context that the user's flags give, or None if they do not load.

    If `asked` is 0, the engine chooses the size.
    """
    if not timeouts:
        return asked or (given.model.context_limit or 0) // given.flags.slots_dividing_context
    dialogue.status("Loading the model to see what context your flags give")
    build = given.builds[0]
    setup = Setup(engine=build.program, context=asked, flags=given.flags.others)
    launch = launch_for(setup.changed(given.flags.values), build, given.model, asked)
    try:
        with build.serve(launch, timeouts) as server:
            tokens = server.loaded.context
    except EngineFailure:
        if asked > (given.model.context_limit or asked):
            # A size above the model's limit is valid only if the engine loads it, as with RoPE
            # scaling. It did not, so report the engine's own error.
            raise
        return None  # The first trial reports the failure.
    return min(tokens, asked) if tokens and asked else tokens


def ollama_context(model: Model, builds: Sequence[Build], cache: Path) -> int:
    tokens = modelfile_build(builds, cache).context_for(model) or DEFAULT_CONTEXT
    return min(max(tokens, _MIN_CONTEXT), model.context_limit or tokens)


def users_setup(given: Given, context: int, timeouts: Timeouts | None, dialogue: Dialogue) -> Setup:
    """Return the engine's defaults with the user's environment variables and flags applied.

    A flag overrides a variable.
    """
    setup = Setup(engine=given.builds[0].program, context=context, flags=given.flags.others)
    if values := _values_of_variables(given, context, timeouts):
        dialogue.say(f"Your engine's environment variables set {changes_text(values)}.")
    return setup.changed(values).changed(given.flags.values)


def _values_of_variables(given: Given, context: int, timeouts: Timeouts | None) -> dict[str, Value]:
    build = given.builds[0]
    values = read_variables(build.users_variables, build)
    # Ollama ignores the KV cache type without flash attention, which it enables for some models.
    kv_type_applies = values.get("flash_attention", True)
    if "kv_type" in values and "flash_attention" not in values and timeouts:
        launch = Launch(given.model, context, environment=build.users_variables)
        kv_type_applies = _load_and_inspect(build, launch, timeouts).cache_types != ("f16", "f16")
    return {key: value for key, value in values.items() if kv_type_applies or key != "kv_type"}


def _load_and_inspect(build: Build, launch: Launch, timeouts: Timeouts) -> Loaded:
    """Load the model, and return what the engine reports.

    If the load fails, the report is empty. The first trial then reports the failure.
    """
    with contextlib.suppress(EngineFailure), build.serve(launch, timeouts) as server:
        return server.loaded
    return Loaded()
