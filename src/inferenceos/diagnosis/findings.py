"""Turns evidence into a ranked list of causes, without running anything."""

import math
from typing import Literal

from inferenceos.cards import all_cards
from inferenceos.diagnosis.evidence import SIGNIFICANT_COST, Evidence
from inferenceos.diagnosis.rules import RULES, Suspicion
from inferenceos.record import Record
from inferenceos.setup import Value


class Finding(Record):
    id: str
    title: str
    evidence: tuple[str, ...]
    cost: float | None
    """How many times faster it would be without this cause; None if nothing shows a cost."""
    basis: Literal["measured", "predicted"] | None
    fix: str
    changes: dict[str, Value | None] | None
    """Card values that would remove or reduce the cause. An empty dict means a plain reload."""
    cards: tuple[str, ...]
    command: str | None = None


def suspicions(evidence: Evidence) -> dict[str, Suspicion]:
    return {key: found for key, rule in RULES.items() if (found := rule.test(evidence))}


def unexplained_gap(evidence: Evidence) -> float | None:
    """Return the gap that remains after dividing out the gains that control runs measured."""
    return evidence.gap and evidence.gap / math.prod(
        max(1.0, gain) for gain in evidence.controls.values()
    )


def find(evidence: Evidence) -> list[Finding]:
    """Return the findings, costliest first, without those that a control run has ruled out."""
    found, gap = [], unexplained_gap(evidence)
    for key, suspicion in suspicions(evidence).items():
        measured = evidence.controls.get(key)
        charged = min(gap, suspicion.explains) if gap and suspicion.explains else None
        cost = measured or suspicion.cost or charged
        if (cost or 0) < SIGNIFICANT_COST:
            if measured:
                continue
            cost = None
        basis: Literal["measured", "predicted"] | None = None
        if cost is not None:
            basis = "measured" if measured or suspicion.cost_is_measured else "predicted"
        changes = suspicion.relief if suspicion.remedy is None else suspicion.remedy
        found.append(
            Finding(
                id=key,
                title=RULES[key].title,
                evidence=suspicion.evidence,
                cost=cost,
                basis=basis,
                fix=suspicion.fix,
                changes=None if changes is None else dict(changes),
                cards=tuple(card.id for card in all_cards().values() if key in card.treats),
            )
        )
    return sorted(found, key=lambda each: -(each.cost or 0))


def bottlenecks(evidence: Evidence) -> list[Finding]:
    """Return the findings that have a cost, or none if the measurement was spoiled."""
    return [] if evidence.spoiled else [each for each in find(evidence) if each.cost]
