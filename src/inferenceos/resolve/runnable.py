"""Adapts a stored setup to the engines, files and GPU memory that are available now."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from inferenceos.cards import launch_for, supported_part
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build
from inferenceos.engines.installed import distinct, open_build
from inferenceos.errors import BadInput
from inferenceos.models import Model
from inferenceos.resolve.digests import draft_digest
from inferenceos.resolve.engines import with_modelfile_engine_first
from inferenceos.resolve.given import Given
from inferenceos.setup import Setup
from inferenceos.store import Saved
from inferenceos.units import size_text


def is_for_another_kind(setup: Setup, given: Given, dialogue: Dialogue) -> bool:
    """Return whether --engine excludes the setup's engine, and names one of another kind.

    Settings that suit one kind of engine can be very slow on another, so they are not carried over.
    """
    if not given.request.engines or any(build.program == setup.engine for build in given.builds):
        return False
    with contextlib.suppress(BadInput):
        if (build := open_build(setup.engine, given.cache)).kind != given.builds[0].kind:
            dialogue.say(f"The saved setup is for {build.name}, so it is not used on this engine.")
            return True
    return False


def runnable_setup(
    setup: Setup,
    saved: Saved | None,
    model: Model,
    builds: Sequence[Build],
    named_engines: Sequence[str],
    cache: Path,
    dialogue: Dialogue,
) -> tuple[Setup, list[Build]]:
    """Return the part of the setup that can run now, and the usable builds.

    The build that the returned setup runs on comes first.
    """
    setups_builds = [build for build in builds if build.program == setup.engine]
    if not setups_builds and not named_engines:
        with contextlib.suppress(BadInput):
            setups_builds = [open_build(setup.engine, cache)]
    builds = distinct([*setups_builds, *builds])
    if model.is_from_ollama and (objection := builds[0].why_cannot_serve(model)):
        # Several Ollama models can share these weights. Keep this engine if the setup was saved for
        # this very model, and otherwise prefer Ollama.
        same_name = saved and saved.subject.manifest == model.manifest
        preferred = (
            builds
            if same_name
            else with_modelfile_engine_first(builds, model, named_engines, cache, Dialogue())
        )
        if preferred[0] is not builds[0]:
            dialogue.say(f"The setup for {builds[0].name} is not used here: {objection}.")
            return Setup(engine=preferred[0].program, context=setup.context), preferred
        dialogue.say(f"{builds[0].name} loads {model.label} without its Modelfile: {objection}.")
    if saved and builds[0].digest != saved.engine_digest:
        dialogue.say(
            f"The engine has changed since the tune: it is now {builds[0].name}, rebuilt or "
            "replaced."
        )
    current_draft_digest = draft_digest(setup, cache)
    if setup.get("draft") and (
        current_draft_digest is None or (saved and current_draft_digest != saved.draft_digest)
    ):
        dialogue.say("The draft model has changed or is missing, so it is left out.")
        setup = setup.changed({"draft": None})
        setup = setup if setup.get("ngram") else setup.changed({"draft_policy": None})
    setup, lacking = supported_part(setup, builds[0])
    if "draft_policy" in lacking:
        # The ngram and draft settings were timed only with that policy, so leave them out too.
        setup = setup.changed({"ngram": None, "draft": None})
    for card_id, reason in lacking.items():
        dialogue.say(f"Leaving out {card_id}: {reason}.")
    return setup, builds


def gpu_memory_shortage(setup: Setup, needed: int, build: Build, model: Model) -> str | None:
    """Describe the shortage if the setup's GPUs have under `needed` bytes free, else None."""
    if not needed:
        return None
    devices = build.devices(launch_for(setup, build, model, setup.context))
    chosen = str(setup.get("device") or "").split(",")
    free = sum(device.free_bytes for device in devices if chosen == [""] or device.id in chosen)
    shortage = f"needs {size_text(needed)} of GPU memory, and {size_text(free)} is free."
    return shortage if needed > free else None
