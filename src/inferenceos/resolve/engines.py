"""Chooses the engine builds that a command may use."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build
from inferenceos.engines.installed import (
    distinct,
    install_engine,
    known_builds,
    modelfile_builds,
    open_build,
)
from inferenceos.errors import BadInput
from inferenceos.machine import describe_machine
from inferenceos.models import Model
from inferenceos.options import Sources


def usable_builds(
    names: Sequence[str],
    sources: Sources,
    dialogue: Dialogue,
    last_used: str | None,
    has_flags: bool,
    ollama_is_enough: bool,
) -> list[Build]:
    """Return the engines that --engine names, or else the installed ones.

    If no installed engine is suitable, llama.cpp is installed.
    """
    cache = sources.cache_dir
    if names:
        return distinct([open_build(name, cache) for name in names])
    builds = known_builds(cache, dialogue, takes_flags=True)
    if last_used:
        with contextlib.suppress(BadInput):
            builds = distinct([open_build(last_used, cache), *builds])
    if not builds and ollama_is_enough:
        builds = modelfile_builds(cache)[:1]
    if any(build.capabilities.takes_flags or not has_flags for build in builds):
        return builds
    return [install_engine(sources, describe_machine(), dialogue), *builds]


def with_modelfile_engine_first(
    builds: Sequence[Build], model: Model, names: Sequence[str], cache: Path, dialogue: Dialogue
) -> list[Build]:
    """Put Ollama first if the model is one of Ollama's.

    Another build is kept only if it would serve the model in the same way.
    """
    if not model.is_from_ollama:
        return list(builds)
    installed = [] if names else modelfile_builds(cache)[:1]
    first, *others = sorted(
        distinct([*installed, *builds]), key=lambda each: not each.capabilities.serves_modelfiles
    )
    if not first.capabilities.serves_modelfiles:
        return list(builds)
    objections = {build: build.why_cannot_serve(model) for build in others}
    for build, objection in objections.items():
        if objection:
            dialogue.say(f"Skipping the engine {build.name}: {objection}.")
    return [first, *(build for build in others if not objections[build])]
