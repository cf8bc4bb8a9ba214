from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._layout import has_explicit_placement
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option
from inferenceos.units import MIB

_DEFAULT_MIB = 1024


class FitMargin(Card):
    """With a smaller margin, the engine's automatic placement (--fit) puts more layers on the GPU.
    Buffers that grow after loading may then run out of memory.
    """

    id = "fit_margin"
    setting = "MiB that the engine's automatic placement leaves free on each GPU"
    acts_on = Acts.GPU
    value_type = Annotated[str, Field(pattern=r"^\d+(,\d+)*$")]
    spellings = {"llamacpp": Option("--fit-target", "-fitt")}
    requires = "a model too large for the GPU, with its placement left to the engine"
    quality_risk = Risk.ROUNDING
    treats = ("gpu_underused", "vram_spill")

    def applies(self, situation: Situation) -> bool:
        return situation.splits_model and not has_explicit_placement(situation.setup)

    def offers(self, situation: Situation) -> Iterable[Offer]:
        margin = situation.demand.reserve_bytes // MIB + 256
        host_bytes = situation.model.weight_bytes - situation.loaded.size_of(
            "weights", on_host=False
        )
        if margin < _DEFAULT_MIB:
            gain = 1 + min(1.0, (_DEFAULT_MIB - margin) * MIB / max(host_bytes, 1)) / 2
            yield Offer(str(margin), "--reserve-vram allows a smaller margin", gain, gain)
