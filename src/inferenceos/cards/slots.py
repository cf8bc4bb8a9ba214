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

_MAX_CONVERSATIONS = 4


class _Ollama(Spelling):
    variables = ("OLLAMA_NUM_PARALLEL",)

    def write(self, value: Value, build: Build) -> Arguments:
        return Arguments(environment={self.variables[0]: str(value)})

    def read(self, given: FlagValues) -> str | None:
        return take(given, *self.variables)


class Slots(Card):
    """With a slot each, concurrent requests are decoded in one batch and each has the full context.
    Conversations that take turns no longer push each other out. Every slot needs a whole KV cache.
    """

    id = "slots"
    setting = "how many requests are served at once, each with the full context"
    acts_on = Acts.SERVER
    value_type = Annotated[int, Field(ge=1, le=256)]
    spellings = {**for_llama_servers(Option("--parallel", "-np")), "ollama": _Ollama()}
    requires = "--concurrency above 1, or conversations that take turns"
    quality_risk = Risk.ROUNDING
    can_beat_bandwidth_limit = True
    automatic = ("default", "-1")

    def applies(self, situation: Situation) -> bool:
        return max(situation.demand.concurrency, situation.demand.conversations) > 1

    def offers(self, situation: Situation) -> Iterable[Offer]:
        demand, current = situation.demand, situation.loaded.slots or 1
        if demand.concurrency > 1:
            gain, why = (
                max(1.15, demand.concurrency / current),
                "one slot for each concurrent request",
            )
            yield Offer(demand.concurrency, why, prefill=1.15, decode=gain)
        wanted = min(demand.conversations, _MAX_CONVERSATIONS) * demand.concurrency
        more_bytes = situation.loaded.size_of("cache", on_host=True) * (wanted / current - 1)
        if (
            wanted > max(current, demand.concurrency)
            and more_bytes < situation.free_memory_bytes / 2
        ):
            why = "conversations that take turns then keep their KV cache"
            yield Offer(wanted, why, prefill=demand.gain_from_caching(if_unknown=1))

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.slots)
