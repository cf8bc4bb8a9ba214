from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option, for_llama_servers
from inferenceos.engines import Loaded
from inferenceos.setup import Value
from inferenceos.units import MIB

_ENGINE_DEFAULT_MIB = 8192


class HostCache(Card):
    """The engine keeps earlier prompts' KV cache in host memory for reuse. Too large a limit causes
    paging, while a small one evicts conversations, which must then be prefilled again.
    """

    id = "host_cache"
    setting = "MiB of host memory for the engine's cached prompts"
    acts_on = Acts.MEMORY
    value_type = Annotated[int, Field(ge=-1)]
    spellings = for_llama_servers(Option("--cache-ram", "-cram"))
    quality_risk = Risk.NONE
    treats = ("memory_pressure", "growing_caches", "prompt_cache_misses")
    combines_with = ("checkpoints",)

    def offers(self, situation: Situation) -> Iterable[Offer]:
        spare = situation.free_memory_bytes - situation.loaded.size_of("weights", on_host=True)
        # Use at most half of the spare memory, in steps of 256 MiB.
        room_mib = max(0, spare // 2 // MIB // 256 * 256)
        current_mib = situation.loaded.host_cache_mib
        larger_mib = min(room_mib, max(_ENGINE_DEFAULT_MIB, 2 * (current_mib or 0)))
        gain = situation.demand.gain_from_caching(if_unknown=1 if current_mib else 2)
        can_grow = current_mib is not None and 0 <= current_mib < larger_mib
        if can_grow and gain > 1 and situation.demand.reuses_prompts:
            yield Offer(larger_mib, "this workload reuses prompt prefixes", prefill=gain)
        elif current_mib and current_mib > room_mib:
            yield Offer(room_mib, f"{current_mib} MiB is over half of the free memory", memory=1.1)
        if current_mib and not situation.demand.reuses_prompts:
            yield Offer(0, "this workload never reuses a prompt", prefill=1.05, memory=1.2)

    def caches_more(self, old: Value | None, new: Value | None) -> bool:
        before, after = (int(_ENGINE_DEFAULT_MIB if each is None else each) for each in (old, new))
        return 0 <= before < after

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.host_cache_mib) if int(value) >= 0 else None
