"""Resolves a catalog to the reviewed profile that fits this machine and model."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from inferenceos.catalog import codec
from inferenceos.catalog.binding import Binding, bind, mismatches, setup_for
from inferenceos.catalog.documents import check_assessment
from inferenceos.catalog.format import Catalog, load
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build, Loaded
from inferenceos.errors import BadInput, EngineFailure, InferenceOSError
from inferenceos.machine import Machine
from inferenceos.models import Model, open_model
from inferenceos.models.find import find_model
from inferenceos.models.library import find_by_digest, ollama_models
from inferenceos.options import ProfileRequest
from inferenceos.resolve.runnable import gpu_memory_shortage
from inferenceos.resolve.serving import ServedSetup
from inferenceos.setup import Setup
from inferenceos.units import size_text


@dataclass(frozen=True)
class Reviewed:
    path: Path
    model: Model
    binding: Binding


def model_for(catalog: Catalog, name: str | None, cache: Path, dialogue: Dialogue) -> Model:
    """Return the named model, or else the first of the catalog's models found on this machine."""
    if name:
        return find_model(name, cache, dialogue)
    wanted = {each.model.content_digest for each in catalog.profiles}
    for label, path, manifest in ollama_models():
        if manifest and codec.digest_of_bytes(Path(manifest).read_bytes()) in wanted:
            dialogue.say(f"Using {label}.")
            return open_model(path, manifest)
    for digest, size in dict.fromkeys(
        (each.model.content_digest, each.model.artifact_bytes) for each in catalog.profiles
    ):
        if model := find_by_digest(digest[-64:], size, Path("model"), cache):
            dialogue.say(f"Using {model.path}.")
            return model
    raise BadInput("None of the catalog's models was found here. Name one with --model.")


def fitting_profile_setup(
    path: Path,
    model: Model,
    builds: Sequence[Build],
    machine: Machine,
    wanted: ProfileRequest,
    cache: Path,
) -> tuple[str, Setup] | None:
    """Return the id and setup of the profile that fits this machine and model, if one does."""
    catalog = load(path)
    if all(each.model.artifact_bytes < model.weight_bytes for each in catalog.profiles):
        return None  # No profile's file is large enough to be this model, so skip the hashing.
    with contextlib.suppress(InferenceOSError):
        binding = bind(catalog, model, builds, machine, wanted, cache)
        profile = binding.selection.effective.profile
        setup = setup_for(path, profile, profile.tuning, model, binding.build, wanted, cache)
        return profile.id, setup
    return None


def reviewed_setup(
    reviewed: Reviewed,
    assessment: Path | None,
    wanted: ProfileRequest,
    cache: Path,
    dialogue: Dialogue,
) -> ServedSetup:
    model, build = reviewed.model, reviewed.binding.build
    effective = reviewed.binding.selection.effective
    profile, tuning, budget = effective.profile, effective.tuning, effective.memory_budget_bytes
    check_assessment(reviewed.path, profile, assessment)
    setup = setup_for(reviewed.path, profile, tuning, model, build, wanted, cache)
    if tuning.gpu_offload_layers and (shortage := gpu_memory_shortage(setup, budget, build, model)):
        raise InferenceOSError(f"Profile {profile.id} {shortage}")

    def check(loaded: Loaded) -> None:
        held = loaded.device_bytes or loaded.size_of("cache") + model.weight_bytes
        problems = mismatches(profile, tuning, loaded)
        if held > budget:
            problems.append(f"it holds {size_text(held)}, over its budget of {size_text(budget)}")
        if problems:
            raise EngineFailure(
                f"The loaded setup does not match the reviewed profile: {problems[0]}."
            )

    dialogue.say(f"Using the reviewed profile {profile.id}.")
    alias = profile.profile_digest.removeprefix("sha256:")
    return ServedSetup(
        model, build, setup, "mixed", tuned=True, pinned=True, alias=alias, check=check
    )
