"""Tells a search what to try first: a reviewed profile, and the cards that fix a finding."""

from typing import NamedTuple

from inferenceos.diagnosis.evidence import Evidence, ModelFacts, speeds_of
from inferenceos.diagnosis.findings import bottlenecks
from inferenceos.engines.installed import missing_features
from inferenceos.measure.trial import Trial
from inferenceos.setup import Setup
from inferenceos.tuning.inputs import TuneInputs


class SearchHints(NamedTuple):
    cards: frozenset[str] = frozenset()
    """The cards that could fix a finding. The race tries them first, even for a small gain."""
    reviewed: Setup | None = None
    """The setup of a reviewed profile that fits this machine and model."""

    def with_findings_of(self, trial: Trial, inputs: TuneInputs) -> "SearchHints":
        """Add the cards that could fix what the diagnosis rules find in the trial."""
        speeds = speeds_of([reply for each in trial.replies.values() for reply in each])
        observed = {"loaded": trial.loaded, "speeds": speeds}
        findings = bottlenecks(
            evidence_before_loading(inputs, trial.setup).model_copy(update=observed)
        )
        return self._replace(cards=self.cards.union(*(finding.cards for finding in findings)))


def with_users_choices(reviewed: Setup, inputs: TuneInputs) -> Setup | None:
    """Return the profile's setup with the user's own context, flags, GPU and slots.

    Skipped cards also keep the user's values.

    Return None if the user has flags, and the profile is for another engine build.
    """
    start = inputs.start
    if start.flags and reviewed.engine != start.engine:
        return None
    kept = {key: start.get(key) for key in (*inputs.options.skipped_cards, "gpu", "slots")}
    return (
        reviewed.changed(kept).with_flags(start.flags).model_copy(update={"context": start.context})
    )


def evidence_before_loading(inputs: TuneInputs, setup: Setup) -> Evidence:
    """Collect the evidence for a diagnosis that is known without loading the model."""
    build = inputs.build_of(setup)
    missing = missing_features(build, inputs.machine)
    complete_builds = (
        each.program for each in inputs.builds if not missing_features(each, inputs.machine)
    )
    return Evidence(
        machine=inputs.machine,
        model=ModelFacts.of(inputs.model),
        settings=dict(setup.settings),
        missing_cpu_features=tuple(missing),
        better_engine=next(complete_builds, None) if missing else None,
        bandwidth=inputs.bandwidth,
    )
