"""What a search tries first: a reviewed profile, and the cards that a finding names."""

from inferenceos.catalog.binding import bind, setup_for
from inferenceos.catalog.format import PACKAGED, load
from inferenceos.diagnosis.evidence import speeds_of
from inferenceos.diagnosis.findings import bottlenecks
from inferenceos.errors import InferenceOSError
from inferenceos.measure.trial import Trial
from inferenceos.setup import Setup
from inferenceos.store import parsed
from inferenceos.tuning.bench import Bench
from inferenceos.tuning.diagnose import Diagnosis
from inferenceos.tuning.patient import facts_of


def leads(bench: Bench, trial: Trial | None) -> set[str]:
    """From the last diagnosis of this very setup, and from the rules on a trial of it."""
    stored = bench.last_diagnosis
    cards = parsed(Diagnosis, stored).leads if stored else set()
    if trial is None:
        return cards
    speeds = speeds_of([reply for each in trial.replies.values() for reply in each])
    seen = facts_of(bench, trial.setup).model_copy(
        update={"loaded": trial.loaded, "speeds": speeds}
    )
    return cards | {card for finding in bottlenecks(seen) for card in finding.cards}


def reviewed_setup(bench: Bench) -> Setup | None:
    """From a profile that fits here, with the user's own context and flags."""
    start, settings = (
        bench.start,
        bench.settings.model_copy(update={"context": bench.start.context}),
    )
    catalog = load(path := settings.catalog or PACKAGED)
    if all(each.model.artifact_bytes < bench.model.weight_bytes for each in catalog.profiles):
        return None
    try:
        binding = bind(catalog, bench.model, bench.builds, bench.machine, settings)
        profile = binding.selection.effective.profile
        setup = setup_for(path, profile, profile.tuning, bench.model, binding.build, settings)
    except InferenceOSError:
        return None
    bench.dialogue.say(f"The reviewed profile {profile.id} fits, so it is tried first.")
    kept = {key: start.get(key) for key in (*bench.skipped, "gpu", "slots")}
    setup = setup.changed(kept).model_copy(update={"context": start.context, "flags": start.flags})
    return None if start.flags and setup.engine != start.engine else setup
