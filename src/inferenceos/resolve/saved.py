"""The one place that looks up which setup is in use for a model."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build
from inferenceos.engines.installed import open_build
from inferenceos.errors import BadInput
from inferenceos.machine import assumed_power_source
from inferenceos.measure.workloads.file import workload_name
from inferenceos.models import Model
from inferenceos.models.find import find_model
from inferenceos.models.model import DEFAULT_CONTEXT
from inferenceos.options import SetupRequest
from inferenceos.resolve.digests import weights_digest
from inferenceos.resolve.given import default_model
from inferenceos.resolve.users_setup import ollama_context
from inferenceos.setup import Setup
from inferenceos.store import Saved, Store, Subject


class NoTune(BadInput):
    def __init__(self) -> None:
        super().__init__("No tune matches. Run `inferenceos tune` first, or see `knowledge`.")


@dataclass(frozen=True)
class InUse:
    """The setup that `inferenceos start` serves for one model, context and workload."""

    tune: Subject
    """The latest matching tune."""
    saved: Saved | None
    """The record of the latest saved setup, if there is one."""
    setup: Setup

    @property
    def is_customised(self) -> bool:
        """Whether a tune must start from it.

        That is so if it was saved, or has flags that no card owns, or a context set by flags.
        """
        return bool(self.saved or self.setup.flags or self.tune.context_source == "flags")

    @property
    def saved_for_engine(self) -> Saved | None:
        """Return `saved`, or None if it was saved for another engine than that of `setup`."""
        return self.saved if self.saved and self.saved.setup.engine == self.setup.engine else None


def digest_if_tuned(model: Model, store: Store, cache: Path) -> str | None:
    """Return the weights' digest, or skip the slow hash if no stored run had a file this size."""
    return weights_digest(model, cache) if store.knows_size(model.path.stat().st_size) else None


def setup_in_use(
    store: Store, digest: str, context: int | None, workload: str | None
) -> InUse | None:
    """Return the saved setup if there is one that suits the user's flags, or else their own.

    Their own setup, flags and GPU are those that the latest tune started with, even if that tune
    saved nothing.
    """
    if not (tune := store.latest_tune(digest, context, workload)):
        return None
    saved = store.saved(digest, tune.context, tune.workload, assumed_power_source())
    start = tune.start
    # If the latest tune started with other flags and on another engine than the saved setup, use
    # that tune's starting setup, since its flags may not suit the saved engine.
    if not saved or (saved.setup.flags != start.flags and saved.setup.engine != start.engine):
        return InUse(tune, saved, start)
    setup = saved.setup.with_flags(start.flags).changed({"gpu": start.get("gpu")})
    return InUse(tune, saved, setup)


def setup_for_model(
    store: Store,
    model: Model,
    request: SetupRequest,
    builds: Sequence[Build],
    cache: Path,
    dialogue: Dialogue,
) -> InUse | None:
    """Return the setup in use for the model, or None if no tune matches.

    For an Ollama model whose context size the user did not choose, a tune matches only if it ran at
    the size that Ollama gives the model now.
    """
    if not (digest := digest_if_tuned(model, store, cache)):
        return None
    workload = named_workload(request)
    found = setup_in_use(store, digest, request.context, workload)
    if (
        not found
        or request.context
        or not model.is_from_ollama
        or _user_chose_context(found.tune, model)
    ):
        return found
    if (context := ollama_context(model, builds, cache)) == found.tune.context:
        return found
    if not (at_context := setup_in_use(store, digest, context, workload)):
        dialogue.say(
            f"Ollama gives {model.label} a context of {context}, and its weights were tuned at "
            f"{found.tune.context}. Tune again, or pass --context {found.tune.context}."
        )
    return at_context


def _user_chose_context(tune: Subject, model: Model) -> bool:
    # Release 0.2.0 did not record the source, and gave every Ollama model the default context.
    source = tune.context_source or ("default" if tune.context == DEFAULT_CONTEXT else "option")
    return tune.manifest == model.manifest and source in ("option", "flags")


def named_workload(request: SetupRequest) -> str | None:
    return workload_name(request.workload) if request.workload else None


def latest_tune(store: Store, request: SetupRequest) -> Subject | None:
    """Return the tune that supplies the model when the user names none."""
    return store.latest_tune(None, request.context, named_workload(request)) or store.latest_tune()


def matching_tune(
    request: SetupRequest, store: Store, cache: Path, dialogue: Dialogue, unapproved: bool = False
) -> tuple[Model | None, Subject]:
    """Return the model if the user named one, and the latest tune that matches the request."""
    model = find_model(request.model, cache, dialogue) if request.model else None
    digest = weights_digest(model, cache) if model else None
    if not (
        tune := store.latest_tune(digest, request.context, named_workload(request), unapproved)
    ):
        raise NoTune
    return model, tune


def find_tuned(
    request: SetupRequest, store: Store, cache: Path, dialogue: Dialogue
) -> tuple[Model, InUse]:
    """Return a tuned model and its setup in use. Raise BadInput if no tune matches."""
    model, tune = matching_tune(request, store, cache, dialogue)
    model = model or default_model(tune, cache, dialogue)
    if model.is_from_ollama:
        builds = []
        with contextlib.suppress(BadInput):
            builds = [open_build(tune.start.engine, cache)]
        found = setup_for_model(store, model, request, builds, cache, dialogue)
    else:
        found = setup_in_use(store, tune.model_digest, tune.context, tune.workload)
    if not found:
        raise NoTune
    return model, found
