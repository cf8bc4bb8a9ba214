from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import (
    Arguments,
    FlagValues,
    Option,
    Spelling,
    for_llama_servers,
    take,
)
from inferenceos.engines import Build, Loaded
from inferenceos.setup import Value


class _Ollama(Spelling):
    variables = ("OLLAMA_NUM_PARALLEL",)

    def write(self, value: Value, build: Build) -> Arguments:
        return Arguments(environment={self.variables[0]: str(value)})

    def read(self, given: FlagValues) -> str | None:
        return take(given, *self.variables)


class Slots(Card):
    """With a slot each, concurrent requests are decoded in one batch and each has the full context.
    Every slot needs a whole KV cache.
    """

    id = "slots"
    setting = "how many requests are served at once, each with the full context"
    acts_on = Acts.SERVER
    value_type = Annotated[int, Field(ge=1, le=256)]
    spellings = {**for_llama_servers(Option("--parallel", "-np")), "ollama": _Ollama()}
    requires = "--concurrency above 1"
    quality_risk = Risk.ROUNDING
    can_beat_bandwidth_limit = True
    automatic = ("default", "-1")

    def applies(self, situation: Situation) -> bool:
        return situation.demand.concurrency > 1

    def offers(self, situation: Situation) -> Iterable[Offer]:
        wanted = situation.demand.concurrency
        gain = max(1.15, wanted / (situation.loaded.slots or 1))
        yield Offer(wanted, "one slot for each concurrent request", reading=1.15, generating=gain)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.slots)
