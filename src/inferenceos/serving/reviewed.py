"""From a catalog to the one profile that may be served here, or a refusal."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from inferenceos.catalog import codec
from inferenceos.catalog.benchmark import read_benchmark
from inferenceos.catalog.binding import Binding, bind, mismatches, setup_for
from inferenceos.catalog.documents import check_assessment
from inferenceos.catalog.format import load
from inferenceos.catalog.select import MAX_OVERRIDES_BYTES, NO_OVERRIDES, Overrides
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Loaded
from inferenceos.engines.installed import engines_for
from inferenceos.errors import EngineFailure, InferenceOSError
from inferenceos.machine import describe_machine
from inferenceos.models import Model
from inferenceos.serving.choice import Choice, lack_of_room
from inferenceos.settings import Settings
from inferenceos.tuning.reviewing import model_for
from inferenceos.units import size_text


@dataclass(frozen=True)
class Reviewed:
    path: Path
    model: Model
    binding: Binding


def select_here(
    path: Path,
    overrides: Path | None,
    evidence: Sequence[Path],
    settings: Settings,
    dialogue: Dialogue,
) -> Reviewed:
    catalog, records = load(path), list(map(read_benchmark, evidence))
    lowered = codec.read(Overrides, overrides, MAX_OVERRIDES_BYTES) if overrides else NO_OVERRIDES
    model, builds = model_for(catalog, settings, dialogue), engines_for(settings, dialogue)
    binding = bind(catalog, model, builds, describe_machine(), settings, lowered, records)
    return Reviewed(path, model, binding)


def activate(
    reviewed: Reviewed, assessment: Path | None, settings: Settings, dialogue: Dialogue
) -> Choice:
    model, build, effective = (
        reviewed.model,
        reviewed.binding.build,
        reviewed.binding.selection.effective,
    )
    profile, tuning, budget = effective.profile, effective.tuning, effective.memory_budget_bytes
    check_assessment(reviewed.path, profile, assessment)
    setup = setup_for(reviewed.path, profile, tuning, model, build, settings)
    if tuning.gpu_offload_layers and (lack := lack_of_room(setup, budget, build, model)):
        raise InferenceOSError(f"Profile {profile.id} {lack}")

    def check(loaded: Loaded) -> None:
        held = loaded.device_bytes or loaded.size_of("cache") + model.weight_bytes
        over = [f"it holds {size_text(held)}, over its budget of {size_text(budget)}"]
        if problems := mismatches(profile, tuning, loaded) + over * (held > budget):
            raise EngineFailure(f"The load is not the reviewed one: {problems[0]}.")

    dialogue.say(f"Using the reviewed profile {profile.id}.")
    alias = profile.profile_digest.removeprefix("sha256:")
    return Choice(model, build, setup, "mixed", tuned=True, pinned=True, alias=alias, check=check)
