"""Which model and setup to serve: what the user said, and the rest from the latest tune."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from inferenceos.cards import PLACING_CARDS, launch_for, override_flags, supported_part
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build, Loaded
from inferenceos.engines.installed import with_native_engine
from inferenceos.errors import BadInput
from inferenceos.machine import Machine, describe_machine
from inferenceos.models import Model
from inferenceos.resolve.given import Given, read_options, weights_digest
from inferenceos.resolve.saved import (
    InUse,
    latest_tune,
    named_workload,
    restore,
    setup_for_model,
    usual_model,
)
from inferenceos.resolve.users_setup import named_context, users_context, users_setup
from inferenceos.settings import Settings
from inferenceos.setup import Setup
from inferenceos.store import Saved, Store
from inferenceos.units import size_text

_PROVEN_ONLY_WITH_ROOM = (
    *PLACING_CARDS,
    "device",
    "tensor_split",
    "fit_margin",
    "micro_batch",
    "batch",
    "draft",
)


@dataclass(frozen=True)
class Choice:
    model: Model
    build: Build
    setup: Setup
    workload: str
    tuned: bool
    pinned: bool = False
    alias: str | None = None
    check: Callable[[Loaded], None] = lambda _loaded: None
    """Raises EngineFailure for a load that is not the one that was reviewed."""


def choose(settings: Settings, flags: Sequence[str], store: Store, dialogue: Dialogue) -> Choice:
    machine, latest = describe_machine(), latest_tune(store, settings)
    given = read_options(
        settings, flags, machine, dialogue, latest.start.engine if latest else None
    )
    model = given.model or usual_model(latest, settings, dialogue)
    named = named_context(given, model)
    found = setup_for_model(store, model, named and named.tokens, given.builds, settings, dialogue)
    saved = found.source if found else None
    _explain(found, model, machine, store, settings, dialogue)
    if found:
        setup, builds = restore(found.setup, saved, model, given.builds, settings, dialogue)
        setup = _with_given_flags(setup, given, builds[0])
    else:
        # The last tune's engine may be of another kind than this model has ever run on.
        builds = sorted(given.builds, key=lambda b: not (model.manifest or b.values_of("--model")))
        if not (given.model or given.has_flags or settings.rpc):
            builds = with_native_engine(builds, model, settings, dialogue)
        context = users_context(given, model, settings, dialogue).tokens
        setup = users_setup(given, builds[0], model, context, settings, dialogue)
        setup, builds = restore(setup, None, model, builds, settings, dialogue)
    if saved and (lack := lack_of_room(setup, saved.device_bytes, builds[0], model)):
        dialogue.say(
            f"The saved setup {lack} Serving with the engine's own fitting instead; the saved "
            "setup is unchanged."
        )
        setup = setup.changed(dict.fromkeys(_PROVEN_ONLY_WITH_ROOM))
    tuned = bool(saved and saved.speedup and (setup.settings or setup.engine == saved.setup.engine))
    workload = found.tune.workload if found else named_workload(settings) or "mixed"
    return Choice(model, builds[0], setup, workload, tuned=tuned)


def _explain(
    found: InUse | None,
    model: Model,
    machine: Machine,
    store: Store,
    settings: Settings,
    dialogue: Dialogue,
) -> None:
    if found and (saved := found.source):
        how = "tuned" if saved.speedup else "that a rollback restored"
        dialogue.say(f"Using the setup {how} for the workload {saved.subject.workload}.")
        _name_changes(saved, machine, dialogue)
    elif found:
        dialogue.say(
            f"The last tune, for {found.tune.workload}, saved nothing; serving the setup that it "
            "kept."
        )
    elif store.was_tuned_at(model.path) and not store.latest_tune(weights_digest(model, settings)):
        dialogue.say(
            f"{model.path} holds other weights than those that were tuned, so the saved setup is "
            "not used. Serving the engine's defaults; `inferenceos tune` tunes the new weights."
        )
    else:
        dialogue.say("No setup is saved for this; serving the defaults. Try `inferenceos tune`.")


def _with_given_flags(setup: Setup, given: Given, build: Build) -> Setup:
    setup, lacking = supported_part(setup.changed(given.flags.values), build)
    unknown = [*lacking, *(w for w in given.flags.others[:1] if build.values_of(w) is None)]
    if unknown:
        raise BadInput(
            f"The saved setup runs on {build.name}, which cannot take {unknown[0]}. Leave that "
            "out, or name a llama-server with --engine."
        )
    if not given.flags.others:
        return setup
    return setup.with_flags(override_flags(setup.flags, given.flags.others, build))


def lack_of_room(setup: Setup, needed: int, build: Build, model: Model) -> str | None:
    if not needed:
        return None
    devices = build.devices(launch_for(setup, build, model, setup.context))
    chosen = str(setup.get("device") or "").split(",")
    free = sum(device.free_bytes for device in devices if chosen == [""] or device.id in chosen)
    lack = f"needs {size_text(needed)} of GPU memory, and {size_text(free)} is free."
    return lack if needed > free else None


def _name_changes(saved: Saved, machine: Machine, dialogue: Dialogue) -> None:
    for trait, now in machine.traits().items():
        if (then := saved.subject.machine.get(trait, now)) != now:
            dialogue.say(f"The {trait} has changed since the tune: it was {then}, and is {now}.")
    if saved.subject.power_source != (machine.power_source or "mains"):
        dialogue.say(
            f"This setup was tuned on {saved.subject.power_source} power; there is no other."
        )
