from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option
from inferenceos.engines import Loaded
from inferenceos.setup import Value


class ChunkReuse(Card):
    """Gain: dropping an old turn does not mean reading all the later ones again.

    Cost: a moved run was computed beside other text, so answers can drift.
    """

    id = "chunk_reuse"
    setting = "reusing cached runs of at least this many tokens, even where they have moved"
    acts_on = Acts.CACHE
    value_type = Annotated[int, Field(ge=0)]
    spellings = {"llamacpp": Option("--cache-reuse")}
    requires = "a workload that returns to its prompts"
    quality_risk = Risk.LOSSY
    treats = ("prompt_cache_misses",)
    recheck_after = ("full_window",)

    def applies(self, situation: Situation) -> bool:
        return situation.demand.reuses_prompts

    def offers(self, situation: Situation) -> Iterable[Offer]:
        gain = 1.2 if situation.demand.may_trim_history else 1.0
        yield Offer(256, "clients that trim their history move the rest", reading=gain)

    def caches_more(self, old: Value | None, new: Value | None) -> bool:
        return bool(new)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return False if loaded.complained("cache_reuse") else None
