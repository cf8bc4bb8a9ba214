from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, ChosenBy, Offer, Risk
from inferenceos.cards._layout import ALL_LAYERS, DENSE_FFN
from inferenceos.cards._situation import Situation
from inferenceos.cards._tensors import FirstLayers


class CpuFfn(Card):
    """Attention and the KV cache stay on the GPU, and the CPU does only the feed-forward matrix
    products. Each such layer costs two transfers between the CPU and the GPU.
    """

    id = "cpu_ffn"
    setting = "how many layers, from the first, keep their dense feed-forward weights on the CPU"
    acts_on = Acts.GPU
    value_type = Annotated[int, Field(ge=0, le=4096)]
    spellings = {"llamacpp": FirstLayers(DENSE_FFN, "--n-cpu-ffn", "-ncffn")}
    requires = "a dense model that is too large for the GPU"
    quality_risk = Risk.ROUNDING
    treats = ("vram_limited",)
    chosen_by = ChosenBy.PLACEMENT
    combines_with = ("cpu_output", "micro_batch", "load_mode", "kv_type")

    def applies(self, situation: Situation) -> bool:
        return situation.splits_model and situation.model.number("expert_count") <= 1

    def offers(self, situation: Situation) -> Iterable[Offer]:
        for count in range(1, situation.model.layer_count + 1):
            why = "attention on the GPU, feed-forward on the CPU"
            yield Offer(count, why, prefill=2, decode=1.3, together={"gpu_layers": ALL_LAYERS})
