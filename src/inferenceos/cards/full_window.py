from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Toggle
from inferenceos.engines import Loaded
from inferenceos.models.memory import windowed_layers
from inferenceos.setup import Value


class FullWindow(Card):
    """Gain: a prompt can be reused up to any point where it differs.

    Cost: several times the cache memory.
    """

    id = "full_window"
    setting = "keeping every token in the caches of sliding-window layers"
    acts_on = Acts.CACHE
    value_type = bool
    spellings = {"llamacpp": Toggle("--swa-full")}
    requires = "a model with windowed layers, and a workload that returns to its prompts"
    quality_risk = Risk.ROUNDING
    treats = ("prompt_cache_misses",)
    combines_with = ("chunk_reuse",)

    def applies(self, situation: Situation) -> bool:
        return situation.demand.reuses_prompts and any(windowed_layers(situation.model))

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(True, "a window cannot be rewound", reading=1.5)

    def caches_more(self, old: Value | None, new: Value | None) -> bool:
        return bool(new)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return value == loaded.full_window
