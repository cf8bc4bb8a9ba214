"""The `candidates` command: it predicts what a tune would try, without loading the model."""

from collections.abc import Sequence
from dataclasses import replace

from inferenceos.cards import ChosenBy, Risk, Situation
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Loaded
from inferenceos.measure.trial import Figures, Trial, figures_by_class
from inferenceos.models.memory import DEFAULT_BATCH, DEFAULT_MICRO_BATCH
from inferenceos.prediction.cost import ClassTimings, Objective
from inferenceos.record import Record
from inferenceos.settings import Settings
from inferenceos.setup import Value
from inferenceos.tuning.offers import offered_changes, without_speculation
from inferenceos.tuning.search import cost_model, situation_of
from inferenceos.tuning.search_hints import SearchHints
from inferenceos.workflows.hints import diagnosed_cards
from inferenceos.workflows.job import Job, open_job

# Prefill is usually this many times as fast as decode on a CPU. It is used only to weigh the two.
_PREFILL_TO_DECODE_RATIO = 6
_RISK_DISCOUNT = {Risk.NONE: 1.0, Risk.ROUNDING: 0.9, Risk.LOSSY: 0.5}


class Candidate(Record):
    card: str
    changes: dict[str, Value | None]
    """The changes to try. It is empty if a tune chooses them by simulation or GPU placement."""
    why: str
    predicted_gain: float
    """The gain if the change works as well as it can. It is never a measurement."""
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
        observed = job.store.latest_trial(job.subject, "observe")
        observed = (
            observed if observed and observed.setup == without_speculation(job.start) else None
        )
        evidence, situation, timings = _basis_for_prediction(job, observed)
        hints = SearchHints(diagnosed_cards(job))
        hints = hints.with_findings_of(observed, job.inputs) if observed else hints
        costs = cost_model(
            job.inputs, Objective(job.inputs.workload.weights, settings.goal), situation, timings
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


def _basis_for_prediction(job: Job, observed: Trial | None) -> tuple[str, Situation, ClassTimings]:
    """Return a description of the evidence, and the situation and speeds that it gives.

    Without an observed trial, the speeds are estimated from the memory bandwidth.
    """
    if observed:
        situation = replace(situation_of(job.inputs, observed, observed), setup=job.start)
        return "the last measured baseline", situation, figures_by_class(observed)
    token_seconds, timings = 1.2 * job.inputs.model.bytes_per_token / job.inputs.bandwidth, {}
    for each in job.inputs.workload.classes:
        read, written = each.token_counts()
        reading = read * token_seconds / _PREFILL_TO_DECODE_RATIO
        timings[each.name] = Figures(reading, token_seconds, read, written)
    setting = job.start.get
    threads = int(setting("threads") or sum(core.fast for core in job.inputs.machine.cores))
    loaded = Loaded(
        threads=threads,
        prompt_threads=int(setting("prompt_threads") or threads),
        batch=int(setting("batch") or DEFAULT_BATCH),
        micro_batch=int(setting("micro_batch") or DEFAULT_MICRO_BATCH),
        flash_attention=setting("flash_attention") is not False,
    )
    situation = job.inputs.situation(
        job.start, loaded, max(each.prefill_tokens for each in timings.values())
    )
    situation = replace(situation, batch_overhead_tokens=_PREFILL_TO_DECODE_RATIO)
    return (
        "the model's file and the machine; run `baseline` for better estimates",
        situation,
        timings,
    )
