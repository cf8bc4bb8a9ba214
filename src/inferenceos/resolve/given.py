"""Resolves the user's options and flags to a model and engine builds."""

from dataclasses import dataclass
from pathlib import Path

from inferenceos.cards import UserFlags, card_named, read_flags
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build
from inferenceos.errors import BadInput
from inferenceos.models import Model, open_model
from inferenceos.models.find import find_model, offer_model
from inferenceos.models.library import find_by_digest
from inferenceos.options import SetupRequest, Sources
from inferenceos.resolve.engines import usable_builds, with_modelfile_engine_first
from inferenceos.store import Subject


@dataclass(frozen=True)
class Given:
    """The user's request, with its model and engines looked up. Saved setups are not yet read."""

    request: SetupRequest
    cache: Path
    model: Model
    builds: list[Build]
    """The usable builds, starting with the user's current one."""
    flags: UserFlags
    supplying_tune: Subject | None
    """The earlier tune that supplied the model, if the user named none."""


def read_request(
    request: SetupRequest,
    sources: Sources,
    dialogue: Dialogue,
    last_tune: Subject | None = None,
    tuning: bool = False,
) -> Given:
    """Look up the request's model and engines. `last_tune` supplies any that it does not name.

    With `tuning`, llama.cpp is installed even for an Ollama model, so that the two can be compared.
    """
    cache = sources.cache_dir
    # The model comes first, so that a bad file is refused before any engine is installed.
    named = find_model(request.model, cache, dialogue) if request.model else None
    arguments = [*request.flags, *(["--rpc", request.rpc] if request.rpc else [])]
    # The last tune's engine is reused only if no flags are given. Flags are written for the user's
    # usual engine, which may be another one.
    last_engine = last_tune.start.engine if last_tune and not request.flags else None
    # An Ollama model needs no other engine, so llama.cpp is installed only for a tune, or if the
    # user gives flags.
    ollama_is_enough = bool(named and named.is_from_ollama and not tuning)
    builds = usable_builds(
        request.engines, sources, dialogue, last_engine, bool(arguments), ollama_is_enough
    )
    if arguments or not request.engines:
        builds.sort(key=lambda build: not build.capabilities.takes_flags)
    flags = read_flags(arguments, builds[0])
    if request.gpu is not None:
        # This is called only as a check: it raises an error if there is no such GPU.
        card_named("gpu").spelling_for(builds[0]).write(request.gpu, builds[0])
        flags.values["gpu"] = request.gpu
    if flags.model:
        in_flags = find_model(flags.model, cache, dialogue)
        if named and named.path.resolve() != in_flags.path.resolve():
            raise BadInput("--model and the flags after `--` name different models. Give only one.")
        named = in_flags
    if ignored := builds[0].ignored_variables():
        dialogue.say(f"Ignoring {', '.join(ignored)}. To use such settings, pass them after `--`.")
    model = named or default_model(last_tune, cache, dialogue)
    if not arguments:
        builds = with_modelfile_engine_first(builds, model, request.engines, cache, dialogue)
    elif model.is_from_ollama and (objection := builds[0].why_cannot_serve(model)):
        raise BadInput(
            f"Ollama takes no flags, and {builds[0].name} cannot stand in for it: {objection}. "
            f"Leave the flags out, or give up the Modelfile with --model {model.path}."
        )
    return Given(request, cache, model, builds, flags, None if named else last_tune)


def default_model(tune: Subject | None, cache: Path, dialogue: Dialogue) -> Model:
    """Return the tune's model, even if its file has moved. With no tune, ask the user for one."""
    if tune is None:
        return offer_model(cache, dialogue)
    path = Path(tune.model_path)
    if path.exists():
        return open_model(path, tune.manifest)
    if moved := find_by_digest(tune.model_digest, tune.model_file_bytes, path, cache):
        dialogue.say(f"The tuned model has moved to {moved.path}.")
        return moved
    raise BadInput(f"The tuned model is no longer at {path}. Give its new path with --model.")
