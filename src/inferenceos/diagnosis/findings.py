"""From evidence to a ranked list of causes. Nothing here runs anything."""

import math
from typing import Literal

from inferenceos.cards import all_cards
from inferenceos.diagnosis.evidence import WORTH_NAMING, Evidence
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
    """Card values that would cure or ease it. Empty means a plain reload."""
    cards: tuple[str, ...]
    command: str | None = None


def suspicions(seen: Evidence) -> dict[str, Suspicion]:
    return {key: found for key, rule in RULES.items() if (found := rule.test(seen))}


def unexplained_gap(seen: Evidence) -> float | None:
    """What is left of the gap after the causes that control runs have measured."""
    return seen.gap and seen.gap / math.prod(max(1.0, gain) for gain in seen.controls.values())


def find(seen: Evidence) -> list[Finding]:
    """The costliest first. A suspicion that a control run has cleared is dropped."""
    found, left = [], unexplained_gap(seen)
    for key, suspicion in suspicions(seen).items():
        measured = seen.controls.get(key)
        charged = min(left, suspicion.explains) if left and suspicion.explains else None
        cost = measured or suspicion.cost or charged
        if (cost or 0) < WORTH_NAMING:
            if measured:
                continue
            cost = None
        changes = suspicion.relief if suspicion.remedy is None else suspicion.remedy
        found.append(
            Finding(
                id=key,
                title=RULES[key].title,
                evidence=suspicion.evidence,
                cost=cost,
                basis=None
                if cost is None
                else "measured"
                if measured or suspicion.cost_is_measured
                else "predicted",
                fix=suspicion.fix,
                changes=None if changes is None else dict(changes),
                cards=tuple(card.id for card in all_cards().values() if key in card.treats),
            )
        )
    return sorted(found, key=lambda each: -(each.cost or 0))


def bottlenecks(seen: Evidence) -> list[Finding]:
    """Those that are shown to cost speed. A spoiled measurement shows nothing."""
    return [] if seen.spoiled else [each for each in find(seen) if each.cost]
