from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option
from inferenceos.engines import Loaded
from inferenceos.setup import Value


class ChunkReuse(Card):
    """When a client drops an old turn, the KV cache of the later turns is shifted and reused, which
    saves their prefill. Those entries were computed with the old turn present, so answers can
    change.
    """

    id = "chunk_reuse"
    setting = "the shortest chunk of KV cache, in tokens, to reuse at a new position"
    acts_on = Acts.CACHE
    value_type = Annotated[int, Field(ge=0)]
    spellings = {"llamacpp": Option("--cache-reuse")}
    requires = "a workload that reuses prompt prefixes"
    quality_risk = Risk.LOSSY
    treats = ("prompt_cache_misses",)
    recheck_after = ("full_window",)

    def applies(self, situation: Situation) -> bool:
        return situation.demand.reuses_prompts

    def offers(self, situation: Situation) -> Iterable[Offer]:
        gain = 1.2 if situation.demand.clients_may_drop_turns else 1.0
        yield Offer(256, "clients may drop old turns, which shifts the rest", prefill=gain)

    def caches_more(self, old: Value | None, new: Value | None) -> bool:
        return bool(new)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return False if loaded.has_complaint("cache_reuse") else None
