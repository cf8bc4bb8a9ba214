"""Adapts a stored setup to the engines, files and GPU memory that are here today."""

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
from inferenceos.setup import Setup
from inferenceos.store import Saved
from inferenceos.units import size_text


def runnable_setup(
    setup: Setup,
    saved: Saved | None,
    model: Model,
    builds: Sequence[Build],
    named_engines: Sequence[str],
    cache: Path,
    dialogue: Dialogue,
) -> tuple[Setup, list[Build]]:
    """Return the setup as it can run today, and the builds with that setup's engine first."""
    own = [build for build in builds if build.program == setup.engine]
    if not own and not named_engines:
        with contextlib.suppress(BadInput):
            own = [open_build(setup.engine, cache)]
    builds = distinct([*own, *builds])
    if model.manifest and (objection := builds[0].objection_to(model)):
        # Setups are saved by weights, which several of Ollama's models can share.
        same_name = saved and saved.subject.manifest == model.manifest
        native = (
            builds
            if same_name
            else with_modelfile_engine_first(builds, model, named_engines, cache, Dialogue())
        )
        if native[0] is not builds[0]:
            dialogue.say(f"The setup for {builds[0].name} is not used here: {objection}.")
            return Setup(engine=native[0].program, context=setup.context), native
        dialogue.say(f"{builds[0].name} takes only the weights of {model.label}: {objection}.")
    if saved and builds[0].digest != saved.engine_digest:
        dialogue.say(
            f"The engine has changed since the tune: it is now {builds[0].name}, rebuilt or "
            "replaced."
        )
    now = draft_digest(setup, cache)
    if setup.get("draft") and (now is None or (saved and now != saved.draft_digest)):
        dialogue.say("The draft model has changed or gone, so it is left out.")
        setup = setup.changed({"draft": None})
    setup, lacking = supported_part(setup, builds[0])
    for card_id, reason in lacking.items():
        dialogue.say(f"Leaving out {card_id}: {reason}.")
    return setup, builds


def lack_of_room(setup: Setup, needed: int, build: Build, model: Model) -> str | None:
    if not needed:
        return None
    devices = build.devices(launch_for(setup, build, model, setup.context))
    chosen = str(setup.get("device") or "").split(",")
    free = sum(device.free_bytes for device in devices if chosen == [""] or device.id in chosen)
    lack = f"needs {size_text(needed)} of GPU memory, and {size_text(free)} is free."
    return lack if needed > free else None
