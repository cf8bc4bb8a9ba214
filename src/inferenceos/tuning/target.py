"""From the user's options to a model, its engines, and the setup that they use now."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from inferenceos.cards import UserFlags, card_named, read_flags, supported_part
from inferenceos.cards.draft import Drafting
from inferenceos.dialogue import Dialogue
from inferenceos.digests import files_digest
from inferenceos.engines import Build
from inferenceos.engines.installed import distinct, open_build, usable_builds, with_native_engine
from inferenceos.engines.llamacpp.build import inherited_options
from inferenceos.errors import BadInput
from inferenceos.machine import Machine
from inferenceos.measure.workload_file import workload_name
from inferenceos.models import Model, open_model
from inferenceos.models.find import find_model
from inferenceos.models.library import find_by_digest
from inferenceos.settings import Settings
from inferenceos.setup import Setup
from inferenceos.store import Saved, Store, Subject


@dataclass(frozen=True)
class Given:
    """What the options and the flags after `--` name. The store may fill in the rest."""

    builds: list[Build]
    flags: UserFlags
    model: Model | None
    _context: int | None

    def context(self, model: Model) -> int | None:
        in_flags = model.context_limit if self.flags.context == 0 else self.flags.context
        if self._context and in_flags and self._context != in_flags:
            raise BadInput(f"--context is {self._context}, but -c gives {in_flags}. Give only one.")
        context = self._context or in_flags
        if context and not 256 <= context <= (model.context_limit or context):
            raise BadInput(
                f"A context of {context} is outside this model's range, 256 to "
                f"{model.context_limit}."
            )
        return context


def read_options(
    settings: Settings,
    flags: Sequence[str],
    machine: Machine,
    dialogue: Dialogue,
    last_engine: str | None = None,
) -> Given:
    # The model comes first, so that a bad file is refused before any engine is installed.
    model = find_model(settings.model, settings.cache_dir, dialogue) if settings.model else None
    builds = usable_builds(settings, machine, dialogue, last_engine)
    if flags or settings.rpc:  # They are llama-server's.
        builds.sort(key=lambda build: build.values_of("--model") is None)
    elif model:
        builds = with_native_engine(builds, model, settings, dialogue)
    read = read_flags([*flags, *(["--rpc", settings.rpc] if settings.rpc else [])], builds[0])
    if settings.gpu is not None:
        card_named("gpu").spelling_for(builds[0]).write(settings.gpu, builds[0])  # It must exist.
        read.values["gpu"] = settings.gpu
    if read.model:
        in_flags = find_model(read.model, settings.cache_dir, dialogue)
        if model and model.path.resolve() != in_flags.path.resolve():
            raise BadInput("--model and the flags after `--` name different models. Give only one.")
        model = in_flags
    if inherited := inherited_options():
        dialogue.say(
            f"Ignoring {', '.join(inherited)}. To use such settings, pass them after `--`."
        )
    return Given(builds, read, model, settings.context)


def weights_digest(model: Model, settings: Settings) -> str:
    return files_digest(model.files, settings.cache_dir)


def draft_digest(setup: Setup, settings: Settings) -> str | None:
    with contextlib.suppress(BadInput):
        if draft := setup.get("draft"):
            return weights_digest(open_model(Path(Drafting.of(draft).path)), settings)
    return None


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


def matching_tune(
    settings: Settings, store: Store, dialogue: Dialogue
) -> tuple[Model | None, Subject]:
    """The latest that matches whatever the user said, with the model if they named one."""
    model = find_model(settings.model, settings.cache_dir, dialogue) if settings.model else None
    workload = workload_name(settings.workload) if settings.workload else None
    digest = weights_digest(model, settings) if model else None
    if not (last := store.latest_tune(digest, settings.context, workload)):
        raise BadInput("No tune matches. Run `inferenceos tune` first, or see `knowledge`.")
    return model, last


def find_tuned(settings: Settings, store: Store, dialogue: Dialogue) -> tuple[Model, Subject]:
    model, last = matching_tune(settings, store, dialogue)
    return model or find_again(last, settings, dialogue), last


def find_again(last: Subject, settings: Settings, dialogue: Dialogue) -> Model:
    path = Path(last.model_path)
    if path.exists():
        return open_model(path, last.manifest)
    if moved := find_by_digest(last.model_digest, last.model_file_bytes, path, settings.cache_dir):
        dialogue.say(f"The tuned model has moved to {moved.path}.")
        return moved
    raise BadInput(f"The tuned model is no longer at {path}. Give its new place with --model.")
