"""Chooses the model and setup to serve, from the user's options and then the latest tune."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from inferenceos.cards import PLACING_CARDS, supported_part
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build, Loaded
from inferenceos.errors import BadInput
from inferenceos.machine import Machine, assumed_power_source, describe_machine
from inferenceos.models import Model
from inferenceos.options import SetupRequest, Sources, Timeouts
from inferenceos.resolve.digests import weights_digest
from inferenceos.resolve.given import Given, read_request
from inferenceos.resolve.runnable import gpu_memory_shortage, is_for_another_kind, runnable_setup
from inferenceos.resolve.saved import InUse, latest_tune, named_workload, setup_for_model
from inferenceos.resolve.users_setup import named_context, users_context, users_setup
from inferenceos.setup import Setup
from inferenceos.store import Saved, Store

# These cards are reset when the GPU has less memory free than the saved setup needs.
_GPU_MEMORY_CARDS = (
    *PLACING_CARDS,
    "device",
    "tensor_split",
    "fit_margin",
    "micro_batch",
    "batch",
    "draft",
)


@dataclass(frozen=True)
class ServedSetup:
    model: Model
    build: Build
    setup: Setup
    workload: str
    tuned: bool
    pinned: bool = False
    alias: str | None = None
    keeps_prompts: bool = False
    """Whether the user has turned the prompt cache on."""
    check: Callable[[Loaded], None] = lambda _loaded: None
    """Raises EngineFailure if what the engine loaded does not match the reviewed profile."""


def choose_setup(
    request: SetupRequest, sources: Sources, timeouts: Timeouts, store: Store, dialogue: Dialogue
) -> ServedSetup:
    given = read_request(request, sources, dialogue, latest_tune(store, request))
    model, cache, named = given.model, given.cache, named_context(given)
    at_context = request._replace(context=named.tokens if named else None)
    in_use = setup_for_model(store, model, at_context, given.builds, cache, dialogue)
    in_use = None if in_use and is_for_another_kind(in_use.setup, given, dialogue) else in_use
    saved = in_use.saved_for_engine if in_use else None
    _explain_choice(in_use, model, store, cache, dialogue)
    if in_use:
        stored = in_use.setup
    else:
        context = users_context(given, timeouts, dialogue).tokens
        stored = users_setup(given, context, timeouts, dialogue)
    setup, (build, *_) = runnable_setup(
        stored, saved, model, given.builds, request.engines, cache, dialogue
    )
    setup = _with_given_flags(setup, given, build)
    if saved and (shortage := gpu_memory_shortage(setup, saved.device_bytes, build, model)):
        dialogue.say(
            f"The saved setup {shortage} Serving with the engine's own fitting instead; the saved "
            "setup is unchanged."
        )
        setup = setup.changed(dict.fromkeys(_GPU_MEMORY_CARDS))
    tuned = bool(saved and saved.speedup and (setup.settings or setup.engine == saved.setup.engine))
    workload = in_use.tune.workload if in_use else named_workload(request) or "mixed"
    return ServedSetup(model, build, setup, workload, tuned=tuned)


def _explain_choice(
    in_use: InUse | None, model: Model, store: Store, cache: Path, dialogue: Dialogue
) -> None:
    if in_use and (saved := in_use.saved_for_engine):
        how = "tuned" if saved.speedup else "that a rollback restored"
        dialogue.say(f"Using the setup {how} for the workload {saved.subject.workload}.")
        _report_machine_changes(saved, describe_machine(), dialogue)
    elif in_use:
        dialogue.say(
            f"The last tune, for {in_use.tune.workload}, saved nothing; serving the setup that it "
            "started from."
        )
    elif store.was_tuned_at(model.path) and not store.latest_tune(weights_digest(model, cache)):
        dialogue.say(
            f"The weights in {model.path} have changed since the tune, so the saved setup is "
            "not used. Serving the engine's defaults; `inferenceos tune` tunes the new weights."
        )
    else:
        dialogue.say("No saved setup matches; serving the model untuned. Try `inferenceos tune`.")


def _with_given_flags(setup: Setup, given: Given, build: Build) -> Setup:
    setup, lacking = supported_part(setup.changed(given.flags.values), build)
    if unknown := next(iter(lacking), None) or build.unknown_flag(given.flags.others):
        raise BadInput(
            f"The saved setup runs on {build.name}, which cannot take {unknown}. Leave that "
            "out, or name a llama-server with --engine."
        )
    if not given.flags.others:
        return setup
    return setup.with_flags(build.override_flags(setup.flags, given.flags.others))


def _report_machine_changes(saved: Saved, machine: Machine, dialogue: Dialogue) -> None:
    for trait, now in machine.traits().items():
        if (before := saved.subject.machine.get(trait, now)) != now:
            dialogue.say(f"The {trait} has changed since the tune: it was {before}, and is {now}.")
    if saved.subject.power_source != assumed_power_source():
        dialogue.say(
            f"This setup was tuned on {saved.subject.power_source} power. None is saved for the "
            "current power source."
        )
