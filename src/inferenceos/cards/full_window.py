from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Toggle
from inferenceos.engines import Loaded
from inferenceos.models.memory import windowed_layers
from inferenceos.setup import Value


class FullWindow(Card):
    """With a full-size cache for sliding-window layers, any prefix of a cached prompt can be
    reused. The KV cache takes several times as much memory.
    """

    id = "full_window"
    setting = "keeping a full-size KV cache for sliding-window layers"
    acts_on = Acts.CACHE
    value_type = bool
    spellings = {"llamacpp": Toggle("--swa-full")}
    requires = "a model with sliding-window layers, and a workload that reuses prompt prefixes"
    quality_risk = Risk.ROUNDING
    treats = ("prompt_cache_misses",)
    combines_with = ("chunk_reuse",)

    def applies(self, situation: Situation) -> bool:
        return situation.demand.reuses_prompts and any(windowed_layers(situation.model))

    def offers(self, situation: Situation) -> Iterable[Offer]:
        gain = situation.demand.gain_from_caching(if_unknown=1.5)
        yield Offer(True, "a sliding-window cache cannot be rewound", prefill=gain)

    def caches_more(self, old: Value | None, new: Value | None) -> bool:
        return bool(new)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return value == loaded.full_window
