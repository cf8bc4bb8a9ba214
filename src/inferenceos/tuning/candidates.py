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
from inferenceos.tuning.bench import Bench, open_bench
from inferenceos.tuning.leads import leads
from inferenceos.tuning.options import options, without_speculation
from inferenceos.tuning.search import cost_model, situation_of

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
    with open_bench(settings, flags, dialogue, measures=False) as bench:
        seen = bench.store.latest_trial(bench.subject, "observe")
        seen = seen if seen and seen.setup == without_speculation(bench.start) else None
        evidence, situation, shape = _best_knowledge(bench, seen)
        named = leads(bench, seen)
        costs = cost_model(
            bench, Objective(bench.workload.weights, settings.goal), situation, shape
        )
    skipped: dict[str, str] = {}
    found: dict[str, Candidate] = {}
    for chosen_by in ChosenBy:
        for card, offer, setup in options(situation, bench.skipped, chosen_by, skipped.__setitem__):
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
                    diagnosed=card.id in named and gain > 1,
                ),
            )
    ranked = sorted(found.values(), key=lambda each: (not each.diagnosed, -each.score))
    return Candidates(evidence=evidence, candidates=tuple(ranked), skipped=skipped)


def _best_knowledge(bench: Bench, seen: Trial | None) -> tuple[str, Situation, Shape]:
    if seen:
        situation = replace(situation_of(bench, seen, seen), setup=bench.start)
        return "the last measured baseline", situation, figures_by_class(seen, seen)
    token_seconds, shape = 1.2 * bench.model.bytes_per_token / bench.bandwidth, {}
    for each in bench.workload.classes:
        read, written = each.token_counts()
        reading = read * token_seconds / _READING_OVER_GENERATING
        shape[each.name] = Figures(reading, token_seconds, read, written)
    given = bench.start.get
    threads = int(given("threads") or sum(core.fast for core in bench.machine.cores))
    loaded = Loaded(
        threads=threads,
        prompt_threads=int(given("prompt_threads") or threads),
        batch=int(given("batch") or DEFAULT_BATCH),
        micro_batch=int(given("micro_batch") or DEFAULT_MICRO_BATCH),
        flash_attention=given("flash_attention") is not False,
    )
    situation = bench.situation(bench.start, loaded, max(each.read for each in shape.values()))
    situation = replace(situation, batch_overhead_tokens=_READING_OVER_GENERATING)
    return "the model's file and the machine; `baseline` measures better", situation, shape
