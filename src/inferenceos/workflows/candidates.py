"""What a tune would try, from arithmetic alone. No model is loaded."""

from collections.abc import Sequence
from dataclasses import replace

from inferenceos.cards import ChosenBy, Risk, Situation
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Loaded
from inferenceos.measure.trial import Figures, Trial, figures_by_class
from inferenceos.models.memory import DEFAULT_BATCH, DEFAULT_MICRO_BATCH
from inferenceos.prediction.cost import Objective, Shape
from inferenceos.record import Record
from inferenceos.settings import Settings
from inferenceos.setup import Value
from inferenceos.tuning.offers import offered_changes, without_speculation
from inferenceos.tuning.search import cost_model, situation_of
from inferenceos.tuning.search_hints import SearchHints
from inferenceos.workflows.hints import diagnosed_cards
from inferenceos.workflows.job import Job, open_job

_READING_OVER_GENERATING = 6  # Usual on a CPU; it only weighs the two against each other.
_RISK_DISCOUNT = {Risk.NONE: 1.0, Risk.ROUNDING: 0.9, Risk.LOSSY: 0.5}


class Candidate(Record):
    card: str
    changes: dict[str, Value | None]
    """Empty where a tune chooses the value by simulation."""
    why: str
    predicted_gain: float
    """If the change works as it can; never a measurement."""
    loads: int
    risk: str
    score: float
    diagnosed: bool
    """Whether a finding names its card."""


class Candidates(Record):
    evidence: str
    candidates: tuple[Candidate, ...]
    skipped: dict[str, str]


def candidates(settings: Settings, flags: Sequence[str], dialogue: Dialogue) -> Candidates:
    with open_job(settings, flags, dialogue, measures=False) as job:
        seen = job.store.latest_trial(job.subject, "observe")
        seen = seen if seen and seen.setup == without_speculation(job.start) else None
        evidence, situation, shape = _best_knowledge(job, seen)
        hints = SearchHints(diagnosed_cards(job))
        hints = hints.with_findings_of(seen, job.inputs) if seen else hints
        costs = cost_model(
            job.inputs, Objective(job.inputs.workload.weights, settings.goal), situation, shape
        )
    skipped: dict[str, str] = {}
    found: dict[str, Candidate] = {}
    for chosen_by in ChosenBy:
        offered = offered_changes(situation, job.inputs.options.skipped_cards, chosen_by)
        skipped |= offered.passed_over
        for card, offer, setup in offered.changes:
            raced = chosen_by == ChosenBy.RACE
            changes = setup.changes_from(situation.setup) if raced else {}
            gain, loads = costs.gain(card, offer), 3 if raced else 2
            found.setdefault(
                f"{card.id} {changes}",
                Candidate(
                    card=card.id,
                    changes=changes,
                    why=offer.why,
                    predicted_gain=gain,
                    loads=loads,
                    risk=card.quality_risk.name.lower(),
                    score=(gain - 1) * _RISK_DISCOUNT[card.quality_risk] / loads,
                    diagnosed=card.id in hints.cards and gain > 1,
                ),
            )
    ranked = sorted(found.values(), key=lambda each: (not each.diagnosed, -each.score))
    return Candidates(evidence=evidence, candidates=tuple(ranked), skipped=skipped)


def _best_knowledge(job: Job, seen: Trial | None) -> tuple[str, Situation, Shape]:
    if seen:
        situation = replace(situation_of(job.inputs, seen, seen), setup=job.start)
        return "the last measured baseline", situation, figures_by_class(seen, seen)
    token_seconds, shape = 1.2 * job.inputs.model.bytes_per_token / job.inputs.bandwidth, {}
    for each in job.inputs.workload.classes:
        read, written = each.token_counts()
        reading = read * token_seconds / _READING_OVER_GENERATING
        shape[each.name] = Figures(reading, token_seconds, read, written)
    given = job.start.get
    threads = int(given("threads") or sum(core.fast for core in job.inputs.machine.cores))
    loaded = Loaded(
        threads=threads,
        prompt_threads=int(given("prompt_threads") or threads),
        batch=int(given("batch") or DEFAULT_BATCH),
        micro_batch=int(given("micro_batch") or DEFAULT_MICRO_BATCH),
        flash_attention=given("flash_attention") is not False,
    )
    situation = job.inputs.situation(job.start, loaded, max(each.read for each in shape.values()))
    situation = replace(situation, batch_overhead_tokens=_READING_OVER_GENERATING)
    return "the model's file and the machine; `baseline` measures better", situation, shape
