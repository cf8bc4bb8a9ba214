from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, ChosenBy, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Toggle
from inferenceos.engines import Loaded
from inferenceos.setup import Value


class CacheOnGpu(Card):
    """Gain: off: a large cache that is mostly empty makes way for weights.

    Cost: off: attention runs on the CPU, more slowly the deeper the prompt.
    """

    id = "cache_on_gpu"
    setting = "keeping the attention cache on the GPU"
    acts_on = Acts.CACHE
    value_type = bool
    spellings = {"llamacpp": Toggle("--no-kv-offload", "-nkvo", means=False)}
    requires = "a GPU, and either a model too large for it or the cache off it now"
    quality_risk = Risk.ROUNDING
    treats = ("gpu_underused",)
    chosen_by = ChosenBy.PLACEMENT

    def applies(self, situation: Situation) -> bool:
        return situation.splits_model

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(False, "short prompts leave most of the cache unread")

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return None if value or not loaded.buffers else not loaded.size_of("cache", on_host=False)
