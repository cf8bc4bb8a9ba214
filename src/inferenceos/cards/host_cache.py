from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option
from inferenceos.engines import Loaded
from inferenceos.setup import Value
from inferenceos.units import MIB


class HostCache(Card):
    """Gain: a cache that fits in free memory never causes paging; one that is off reuses nothing.

    Cost: a conversation that was pushed out must be read again.
    """

    id = "host_cache"
    setting = "MiB of host memory that keep earlier prompts for reuse"
    acts_on = Acts.MEMORY
    value_type = Annotated[int, Field(ge=-1)]
    spellings = {"llamacpp": Option("--cache-ram", "-cram")}
    quality_risk = Risk.NONE
    treats = ("memory_pressure", "growing_caches", "prompt_cache_misses")
    combines_with = ("checkpoints",)

    def offers(self, situation: Situation) -> Iterable[Offer]:
        spare = situation.free_memory_bytes - situation.loaded.size_of("weights", on_host=True)
        room_mib, now = max(0, spare // 2 // MIB // 256 * 256), situation.loaded.host_cache_mib
        if now == 0 and situation.demand.reuses_prompts and room_mib:
            yield Offer(min(room_mib, 8192), "this workload returns to its prompts", reading=2)
        elif now and now > room_mib:
            yield Offer(room_mib, f"{now} MiB is over half of the free memory", memory=1.1)
        if now and not situation.demand.reuses_prompts:
            yield Offer(0, "this workload never returns to a prompt", reading=1.05, memory=1.2)

    def caches_more(self, old: Value | None, new: Value | None) -> bool:
        return old == 0

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.host_cache_mib) if int(value) >= 0 else None
