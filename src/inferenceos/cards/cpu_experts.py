from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, ChosenBy, Offer, Risk
from inferenceos.cards._layout import ALL_LAYERS
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import FlagValues, take
from inferenceos.cards._tensors import FirstLayers


class _Spelling(FirstLayers):
    def read(self, given: FlagValues) -> str | None:
        return super().read(given) if take(given, "--cpu-moe", "-cmoe") is None else str(ALL_LAYERS)


class CpuExperts(Card):
    """Each token uses only a few experts, so they are the cheapest weights to keep on the CPU.
    During prefill, they are copied to the GPU for every ubatch.
    """

    id = "cpu_experts"
    setting = "how many layers, from the first, keep their experts on the CPU"
    acts_on = Acts.GPU
    value_type = Annotated[int, Field(ge=0, le=4096)]
    spellings = {"llamacpp": _Spelling(r"ffn_\w+_(ch|)exps", "--n-cpu-moe", "-ncmoe")}
    requires = "a mixture-of-experts model that is too large for the GPU"
    quality_risk = Risk.ROUNDING
    treats = ("vram_limited",)
    chosen_by = ChosenBy.PLACEMENT
    combines_with = ("micro_batch", "load_mode", "kv_type")

    def applies(self, situation: Situation) -> bool:
        return situation.splits_model and situation.model.number("expert_count") > 1

    def offers(self, situation: Situation) -> Iterable[Offer]:
        for count in range(1, situation.model.layer_count + 1):
            why = "attention on the GPU, experts on the CPU"
            yield Offer(count, why, prefill=3, together={"gpu_layers": ALL_LAYERS})
