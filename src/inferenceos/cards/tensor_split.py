import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option
from inferenceos.engines import Loaded
from inferenceos.setup import Value

# The share of a device's free memory to fill. The rest is for its compute buffer and the reserve.
_FILLED = 0.8


class TensorSplit(Card):
    """The engine splits layers in proportion to memory, but it is faster to fill the fastest device
    first. That device is then left with little free memory.
    """

    id = "tensor_split"
    setting = "each device's share of the layers"
    acts_on = Acts.GPU
    value_type = Annotated[str, Field(pattern=r"^[\d.]+([,/][\d.]+)*$")]
    spellings = {"llamacpp": Option("--tensor-split", "-ts")}
    requires = "several devices that hold the whole model between them"
    quality_risk = Risk.ROUNDING
    can_beat_bandwidth_limit = True

    def applies(self, situation: Situation) -> bool:
        several = len(situation.devices) > 1 and not situation.setup.get("device")
        return several and not situation.computes_on_cpu

    def offers(self, situation: Situation) -> Iterable[Offer]:
        # Which device is fastest is not known, so each is favoured in turn.
        for favoured in situation.devices:
            share = min(1.0, _FILLED * favoured.free_bytes / situation.loaded.device_bytes)
            others = sum(each.free_bytes for each in situation.devices) - favoured.free_bytes
            shares = [
                share if each is favoured else (1 - share) * each.free_bytes / max(others, 1)
                for each in situation.devices
            ]
            value = ",".join(str(round(100 * each)) for each in shares)
            yield Offer(value, f"as much as fits on {favoured.id}", prefill=1.25, decode=1.25)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        shares = [float(share) for share in re.split("[,/]", str(value))]
        weight_buffer_sizes = [
            b.size_bytes
            for b in loaded.buffers
            if b.use == "weights" and not (b.on_host or b.draft)
        ]
        return 0 < len(weight_buffer_sizes) <= sum(map(bool, shares)) if loaded.buffers else None
