"""Reads what the options and the flags after `--` name."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from inferenceos.cards import UserFlags, card_named, read_flags
from inferenceos.cards.draft import Drafting
from inferenceos.dialogue import Dialogue
from inferenceos.digests import files_digest
from inferenceos.engines import Build
from inferenceos.engines.installed import usable_builds, with_native_engine
from inferenceos.engines.llamacpp.build import inherited_options
from inferenceos.errors import BadInput
from inferenceos.machine import Machine
from inferenceos.models import Model, open_model
from inferenceos.models.find import find_model
from inferenceos.settings import Settings
from inferenceos.setup import Setup


@dataclass(frozen=True)
class Given:
    """What the user named. The store may fill in the rest."""

    builds: list[Build]
    flags: UserFlags
    has_flags: bool
    """Whether anything followed `--`."""
    model: Model | None
    context: int | None
    """From --context."""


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
    return Given(builds, read, bool(flags), model, settings.context)


def weights_digest(model: Model, settings: Settings) -> str:
    return files_digest(model.files, settings.cache_dir)


def draft_digest(setup: Setup, settings: Settings) -> str | None:
    with contextlib.suppress(BadInput):
        if draft := setup.get("draft"):
            return weights_digest(open_model(Path(Drafting.of(draft).path)), settings)
    return None
