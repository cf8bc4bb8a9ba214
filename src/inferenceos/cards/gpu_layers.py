from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, ChosenBy, Offer, Risk
from inferenceos.cards._layout import ALL_LAYERS
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option


class GpuLayers(Card):
    """Each layer on the GPU runs at the GPU's memory bandwidth. Setting the count turns off the
    engine's automatic placement (--fit), and too high a count runs out of memory.
    """

    id = "gpu_layers"
    setting = "how many layers the GPU holds, counting the output layer"
    acts_on = Acts.GPU
    value_type = Annotated[int, Field(ge=0, le=100_000)]
    spellings = {
        "llamacpp": Option("--gpu-layers", "-ngl", "--n-gpu-layers"),
        "ollama": Option("num_gpu"),
    }
    requires = "a GPU that does not already hold the whole model"
    quality_risk = Risk.ROUNDING
    treats = ("gpu_unused", "gpu_underused", "vram_limited", "vram_spill")
    chosen_by = ChosenBy.PLACEMENT
    combines_with = ("cpu_output", "micro_batch", "kv_type")
    automatic = ("default", "auto", "-1")

    def applies(self, situation: Situation) -> bool:
        return situation.splits_model

    def offers(self, situation: Situation) -> Iterable[Offer]:
        for count in range(situation.model.layer_count + 1, 0, -1):
            yield Offer(count, "offload whole layers", decode=1.1)

    def normalise(self, text: str) -> str:
        return str(ALL_LAYERS) if text.lower() == "all" else text
