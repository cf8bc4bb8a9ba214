"""Asks a local model for a second opinion, limited to ranking known findings and cards."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import ConfigDict, Field, ValidationError

from inferenceos.cards import all_cards
from inferenceos.diagnosis.evidence import Evidence
from inferenceos.diagnosis.findings import Finding
from inferenceos.diagnosis.rules import RULES
from inferenceos.engines import Chat, Endpoint
from inferenceos.errors import EngineFailure
from inferenceos.measure.quality.probes import ask_without_thinking
from inferenceos.record import Record
from inferenceos.units import size_text

_ANSWER_TOKENS, _MOST_ITEMS = 120, 3
LIMIT_SECONDS = 300


class Advice(Record):
    model_config = ConfigDict(extra="forbid")

    findings: tuple[str, ...] = Field(min_length=1, max_length=_MOST_ITEMS)
    evidence: tuple[str, ...] = Field(min_length=1, max_length=_MOST_ITEMS)
    cards: tuple[str, ...] = Field(max_length=_MOST_ITEMS)


class Opinion(Record):
    """A model's advice. It is shown to the user, and affects no decision."""

    model: str | None = None
    asked_because: str = "it was asked for"
    advice: Advice | None = None
    problem: str | None = None
    """Why there is no advice."""


def observations(evidence: Evidence, findings: Sequence[Finding]) -> dict[str, str]:
    """Return the facts that the model may cite, by id. They hold no text of a file or prompt."""
    usage, loaded, ceiling = evidence.usage, evidence.loaded, evidence.ceiling
    figures: dict[str, tuple[float | None, str]] = {
        "generation": (evidence.speeds.generating, "it writes {:.1f} tokens/s"),
        "generation_limit": (ceiling.generating, "the hardware could write {:.0f} tokens/s"),
        "reading": (evidence.speeds.reading, "it reads {:.0f} tokens/s"),
        "reading_limit": (ceiling.reading, "the hardware could read {:.0f} tokens/s"),
        "threads": (loaded.threads, "it runs {} threads"),
        "cpus": (
            evidence.machine.usable_threads if evidence.machine else None,
            "it may use {} CPUs",
        ),
        "other_load": (usage.foreign_load, "other programs use {:.0%} of the CPU"),
        "faults": (usage.faults_per_second, "it waits for the disk {:.0f} times a second"),
        "gpu_busy": (usage.gpu_busy, "the GPU is {:.0%} busy"),
        "host_share": (evidence.host_share, "{:.0%} of the weights are on the CPU"),
    }
    known = {key: text.format(value) for key, (value, text) in figures.items() if value is not None}
    if usage.available_memory_bytes is not None:
        known["free_memory"] = f"{size_text(usage.available_memory_bytes)} of memory is free"
    return known | {f"{each.id}_signal": "; ".join(each.evidence) for each in findings}


def _choices(evidence: Evidence, findings: Sequence[Finding]) -> dict[str, list[str]]:
    causes = sorted(each.id for each in findings if each.cost) or sorted(RULES)
    cards = [card.id for card in all_cards().values() if set(card.treats) & set(causes)]
    return {"findings": causes, "evidence": list(observations(evidence, findings)), "cards": cards}


def question(evidence: Evidence, findings: Sequence[Finding], reverse: bool) -> Chat:
    step = -1 if reverse else 1
    choices = {name: items[::step] for name, items in _choices(evidence, findings).items()}
    lines = [
        "A language model runs slowly on this computer. Evidence:",
        *(f"- {key}: {text}" for key, text in [*observations(evidence, findings).items()][::step]),
        "Possible causes:",
        *(f"- {key}: {RULES[key].title}" for key in choices["findings"]),
        "Give JSON with the likeliest causes first, the evidence for them, and the cards to try.",
    ]
    properties: dict[str, Any] = {
        name: {
            "type": "array",
            "items": {"enum": allowed} if allowed else {"type": "string"},
            "minItems": int(name != "cards"),
            "maxItems": min(_MOST_ITEMS, len(allowed)),
        }
        for name, allowed in choices.items()
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    shape = {"type": "json_schema", "json_schema": {"name": "advice", "schema": schema}}
    return ask_without_thinking("\n".join(lines), _ANSWER_TOKENS, response_format=shape)


def consult(endpoint: Endpoint, evidence: Evidence, findings: Sequence[Finding]) -> Advice:
    """Ask twice, reversing the lists, because a small model tends to follow their order."""
    advice, again = (ask_once(endpoint, evidence, findings, reverse) for reverse in (False, True))
    if advice.findings[0] != again.findings[0]:
        raise EngineFailure("Its answer changes with the order in which the causes are listed.")
    return advice


def ask_once(
    endpoint: Endpoint, evidence: Evidence, findings: Sequence[Finding], reverse: bool = False
) -> Advice:
    """Ask for advice, and raise EngineFailure if it is invalid: engines may ignore a schema."""
    text = endpoint.chat(question(evidence, findings, reverse), LIMIT_SECONDS).text
    try:
        advice = Advice.model_validate(json.loads(text))
    except (ValueError, ValidationError) as error:
        raise EngineFailure("Its answer does not follow the schema.") from error
    chosen = {name: tuple(dict.fromkeys(items)) for name, items in advice}
    if any(
        set(chosen[name]) - set(allowed) for name, allowed in _choices(evidence, findings).items()
    ):
        raise EngineFailure("Its answer names a finding, a card or evidence that does not exist.")
    return Advice(**chosen)
