"""The cards that a search tries first, because a finding names them."""

from inferenceos.diagnosis.evidence import speeds_of
from inferenceos.diagnosis.findings import bottlenecks
from inferenceos.measure.trial import Trial
from inferenceos.tuning.bench import Bench
from inferenceos.tuning.diagnose import Diagnosis
from inferenceos.tuning.patient import facts_of


def leads(bench: Bench, trial: Trial | None) -> set[str]:
    """From the last diagnosis of this very setup, and from the rules on a trial of it."""
    stored = bench.last_diagnosis
    cards = Diagnosis.model_validate_json(stored).leads if stored else set()
    if trial is None:
        return cards
    speeds = speeds_of([reply for each in trial.replies.values() for reply in each])
    seen = facts_of(bench, trial.setup).model_copy(
        update={"loaded": trial.loaded, "speeds": speeds}
    )
    return cards | {card for finding in bottlenecks(seen) for card in finding.cards}
