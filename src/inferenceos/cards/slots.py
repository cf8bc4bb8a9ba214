from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Given, Option, Spelling, Words, take
from inferenceos.engines import Build, Loaded
from inferenceos.setup import Value


class _Ollama(Spelling):
    variables = ("OLLAMA_NUM_PARALLEL",)

    def write(self, value: Value, build: Build) -> Words:
        return Words(environment={self.variables[0]: str(value)})

    def read(self, given: Given) -> str | None:
        return take(given, *self.variables)


class Slots(Card):
    id = "slots"
    setting = "requests served at once, each with the full context to itself"
    acts_on = Acts.SERVER
    value_type = Annotated[int, Field(ge=1, le=256)]
    spellings = {"llamacpp": Option("--parallel", "-np"), "ollama": _Ollama()}
    requires = "--concurrency above 1"
    gains = "requests share each pass over the weights, and none runs out of context"
    losses = "one whole cache for each slot"
    quality_risk = Risk.ROUNDING
    reads_less = True
    automatic = ("default", "-1")

    def applies(self, situation: Situation) -> bool:
        return situation.demand.concurrency > 1

    def offers(self, situation: Situation) -> Iterable[Offer]:
        wanted = situation.demand.concurrency
        gain = max(1.15, wanted / (situation.loaded.slots or 1))
        yield Offer(wanted, "one slot for each request at once", reading=1.15, generating=gain)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.slots)
