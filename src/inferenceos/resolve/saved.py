"""The one place that looks up which setup is in use for a model."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from inferenceos.cards import supported_part
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build
from inferenceos.engines.installed import distinct, open_build, with_native_engine
from inferenceos.errors import BadInput
from inferenceos.machine import host
from inferenceos.measure.workload_file import workload_name
from inferenceos.models import Model, open_model
from inferenceos.models.find import find_model, offer_model
from inferenceos.models.library import find_by_digest
from inferenceos.models.model import DEFAULT_CONTEXT
from inferenceos.resolve.given import draft_digest, weights_digest
from inferenceos.resolve.users_setup import ollama_context
from inferenceos.settings import Settings
from inferenceos.setup import Setup
from inferenceos.store import Saved, Store, Subject

_NO_TUNE = "No tune matches. Run `inferenceos tune` first, or see `knowledge`."


@dataclass(frozen=True)
class InUse:
    """What `start` serves for one model, context and workload."""

    tune: Subject
    """The latest matching tune."""
    saved: Saved | None
    """The latest saved change, if there is one."""
    setup: Setup

    @property
    def source(self) -> Saved | None:
        """The saved change that `setup` comes from, unless flags have led to another engine."""
        return self.saved if self.saved and self.saved.setup.engine == self.setup.engine else None


def power_source() -> str:
    return host.power_source() or "mains"


def setup_in_use(
    store: Store, digest: str, context: int | None, workload: str | None
) -> InUse | None:
    """The user's flags and GPU are those of the latest tune, even if it saved nothing."""
    if not (tune := store.latest_tune(digest, context, workload)):
        return None
    saved, start = store.saved(digest, tune.context, tune.workload, power_source()), tune.start
    if not saved or (saved.setup.flags != start.flags and saved.setup.engine != start.engine):
        return InUse(tune, saved, start)
    setup = saved.setup.with_flags(start.flags).changed({"gpu": start.get("gpu")})
    return InUse(tune, saved, setup)


def setup_for_model(
    store: Store,
    model: Model,
    context: int | None,
    builds: list[Build],
    settings: Settings,
    dialogue: Dialogue,
) -> InUse | None:
    """With no context named, an Ollama model keeps the one that Ollama gives it today."""
    # Weights that were never tuned need not be read just to find that out.
    if not store.knows_size(model.path.stat().st_size):
        return None
    digest, workload = weights_digest(model, settings), named_workload(settings)
    found = setup_in_use(store, digest, context, workload)
    if not found or context or not model.manifest or _chose_its_context(found.tune, model):
        return found
    if (context := ollama_context(model, builds, settings)) == found.tune.context:
        return found
    if not (at_context := setup_in_use(store, digest, context, workload)):
        dialogue.say(
            f"Ollama gives {model.label} a context of {context}, and its weights were tuned at "
            f"{found.tune.context}. Tune again, or pass --context {found.tune.context}."
        )
    return at_context


def _chose_its_context(tune: Subject, model: Model) -> bool:
    # Release 0.2.0 recorded no source, and gave every Ollama model the default.
    source = tune.context_source or ("default" if tune.context == DEFAULT_CONTEXT else "option")
    return tune.manifest == model.manifest and source in ("option", "flags")


def named_workload(settings: Settings) -> str | None:
    return workload_name(settings.workload) if settings.workload else None


def latest_tune(store: Store, settings: Settings) -> Subject | None:
    """The tune whose model is meant when the user names none."""
    return (
        store.latest_tune(None, settings.context, named_workload(settings)) or store.latest_tune()
    )


def usual_model(tune: Subject | None, settings: Settings, dialogue: Dialogue) -> Model:
    """The model of that tune, or with no tune, one that the user picks."""
    if tune:
        return find_again(tune, settings, dialogue)
    return offer_model(settings.cache_dir, dialogue)


def matching_tune(
    settings: Settings, store: Store, dialogue: Dialogue
) -> tuple[Model | None, Subject]:
    """The latest tune that matches whatever the user said, with the model if they named one."""
    model = find_model(settings.model, settings.cache_dir, dialogue) if settings.model else None
    digest = weights_digest(model, settings) if model else None
    if not (tune := store.latest_tune(digest, settings.context, named_workload(settings))):
        raise BadInput(_NO_TUNE)
    return model, tune


def find_tuned(settings: Settings, store: Store, dialogue: Dialogue) -> tuple[Model, InUse]:
    model, tune = matching_tune(settings, store, dialogue)
    model = model or find_again(tune, settings, dialogue)
    if model.manifest:
        builds = []
        with contextlib.suppress(BadInput):
            builds = [open_build(tune.start.engine, settings)]
        found = setup_for_model(store, model, settings.context, builds, settings, dialogue)
    else:
        found = setup_in_use(store, tune.model_digest, tune.context, tune.workload)
    if not found:
        raise BadInput(_NO_TUNE)
    return model, found


def find_again(last: Subject, settings: Settings, dialogue: Dialogue) -> Model:
    path = Path(last.model_path)
    if path.exists():
        return open_model(path, last.manifest)
    if moved := find_by_digest(last.model_digest, last.model_file_bytes, path, settings.cache_dir):
        dialogue.say(f"The tuned model has moved to {moved.path}.")
        return moved
    raise BadInput(f"The tuned model is no longer at {path}. Give its new place with --model.")


def restore(
    setup: Setup,
    saved: Saved | None,
    model: Model,
    builds: Sequence[Build],
    settings: Settings,
    dialogue: Dialogue,
) -> tuple[Setup, list[Build]]:
    """A stored setup as it can run today, and the builds with its own first."""
    own = [build for build in builds if build.program == setup.engine]
    if not own and not settings.engine:
        with contextlib.suppress(BadInput):
            own = [open_build(setup.engine, settings)]
    builds = distinct([*own, *builds])
    if model.manifest and (objection := builds[0].objection_to(model)):
        # Setups are saved by weights, which several of Ollama's models can share.
        same_name = saved and saved.subject.manifest == model.manifest
        native = builds if same_name else with_native_engine(builds, model, settings, Dialogue())
        if native[0] is not builds[0]:
            dialogue.say(f"The setup for {builds[0].name} is not used here: {objection}.")
            return Setup(engine=native[0].program, context=setup.context), native
        dialogue.say(f"{builds[0].name} takes only the weights of {model.label}: {objection}.")
    if saved and builds[0].digest != saved.engine_digest:
        dialogue.say(
            f"The engine has changed since the tune: it is now {builds[0].name}, rebuilt or "
            "replaced."
        )
    now = draft_digest(setup, settings)
    if setup.get("draft") and (now is None or (saved and now != saved.draft_digest)):
        dialogue.say("The draft model has changed or gone, so it is left out.")
        setup = setup.changed({"draft": None})
    setup, lacking = supported_part(setup, builds[0])
    for card_id, reason in lacking.items():
        dialogue.say(f"Leaving out {card_id}: {reason}.")
    return setup, builds
