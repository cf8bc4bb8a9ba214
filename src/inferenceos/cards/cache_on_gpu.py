from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, ChosenBy, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Toggle
from inferenceos.engines import Loaded
from inferenceos.setup import Value


class CacheOnGpu(Card):
    """Moving a large, mostly empty KV cache to the host frees GPU memory for weights. Attention
    then runs on the CPU, which gets slower as the prompt gets longer.
    """

    id = "cache_on_gpu"
    setting = "keeping the KV cache on the GPU"
    acts_on = Acts.CACHE
    value_type = bool
    spellings = {"llamacpp": Toggle("--no-kv-offload", "-nkvo", means=False)}
    requires = "a GPU, with some weights or KV cache currently in host memory"
    quality_risk = Risk.ROUNDING
    treats = ("gpu_underused",)
    chosen_by = ChosenBy.PLACEMENT

    def applies(self, situation: Situation) -> bool:
        return situation.splits_model

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(False, "short prompts use little of the KV cache")

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return None if value or not loaded.buffers else not loaded.size_of("cache", on_host=False)
