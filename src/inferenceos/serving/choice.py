"""Which model and setup to serve: what the user said, and the rest from the latest tune."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from inferenceos.cards import PLACING_CARDS, launch_for
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build, Loaded
from inferenceos.machine import Machine, describe_machine
from inferenceos.measure.workload_file import workload_name
from inferenceos.models import Model
from inferenceos.models.find import offer_model
from inferenceos.settings import Settings
from inferenceos.setup import Setup
from inferenceos.store import Saved, Store
from inferenceos.tuning.target import find_again, read_options, restore, weights_digest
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
    machine = describe_machine()
    latest = store.latest_tune()
    given = read_options(
        settings, flags, machine, dialogue, latest.start.engine if latest else None
    )
    workload = workload_name(settings.workload) if settings.workload else None
    model = given.model
    if model is None:
        last = store.latest_tune(None, settings.context, workload) or latest
        model = (
            find_again(last, settings, dialogue)
            if last
            else offer_model(settings.cache_dir, dialogue)
        )
    # Weights that were never tuned need not be read just to find that out.
    digest = weights_digest(model, settings) if store.knows_size(model.path.stat().st_size) else ""
    last = store.latest_tune(digest, given.context(model), workload)
    context = last.context if last else model.context_for(given.context(model))
    power = machine.power_source or "mains"
    saved = store.saved(digest, context, last.workload, power) if last else None
    # The last tune's engine may be of another kind than this model has ever run on.
    usual = next(
        (b for b in given.builds if model.manifest or b.values_of("--model")), given.builds[0]
    )
    setup = Setup(engine=usual.program, context=context)
    if saved:
        how = "tuned" if saved.speedup else "that a rollback restored"
        dialogue.say(f"Using the setup {how} for the workload {saved.subject.workload}.")
        _name_changes(saved, machine, dialogue)
        setup = saved.setup
    elif last:
        dialogue.say(
            f"The last tune, for {last.workload}, saved nothing; serving the setup that it kept."
        )
        setup = last.start
    elif store.was_tuned_at(model.path) and not store.latest_tune(digest):
        dialogue.say(
            f"{model.path} holds other weights than those that were tuned, so the saved setup is "
            "not used. Serving the engine's defaults; `inferenceos tune` tunes the new weights."
        )
    else:
        dialogue.say("No setup is saved for this; serving the defaults. Try `inferenceos tune`.")
    setup, builds = restore(setup, saved, model, given.builds, settings, dialogue)
    kept = setup.flags
    passed_on = kept if kept == given.flags.others else (*kept, *given.flags.others)
    setup = setup.changed(given.flags.values).model_copy(update={"flags": passed_on})
    if saved and (lack := lack_of_room(setup, saved.device_bytes, builds[0], model)):
        dialogue.say(
            f"The saved setup {lack} Serving with the engine's own fitting instead; the saved "
            "setup is unchanged."
        )
        setup = setup.changed(dict.fromkeys(_PROVEN_ONLY_WITH_ROOM))
    tuned = bool(saved and saved.speedup and (setup.settings or setup.engine == saved.setup.engine))
    name = last.workload if last else workload or "mixed"
    return Choice(model, builds[0], setup, name, tuned=tuned)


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
