from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._layout import PLACING_CARDS
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option
from inferenceos.engines import Loaded
from inferenceos.setup import Value

# If the CPU would decode this many times faster than a GPU, expect it to win at prefill too.
_VERY_WEAK_GPU_GAIN = 4


class Device(Card):
    """A weak GPU can be slower than the CPU, and a slow GPU holds back a fast one. Using fewer
    devices leaves less memory for the model.
    """

    id = "device"
    setting = "the devices that the engine uses, or none for the CPU only"
    acts_on = Acts.GPU
    value_type = Annotated[str, Field(pattern=r"^[\w.:\[\]-]+(,[\w.:\[\]-]+)*$")]
    spellings = {"llamacpp": Option("--device", "-dev")}
    requires = "a GPU"
    quality_risk = Risk.ROUNDING
    treats = ("gpu_unused", "weak_gpu")
    can_beat_bandwidth_limit = True

    def applies(self, situation: Situation) -> bool:
        return bool(situation.devices or situation.setup.get(self.id))

    def offers(self, situation: Situation) -> Iterable[Offer]:
        reset_placement = dict.fromkeys((*PLACING_CARDS, "tensor_split"))
        if situation.setup.get(self.id):
            yield Offer(None, "use every device", prefill=1.5, decode=1.5)
        if situation.uses_gpu:
            gain = situation.cpu_alone_gain
            # A discrete GPU that decodes a little slower than the CPU still prefills far faster.
            weak_gpu = situation.machine.unified_memory or gain > _VERY_WEAK_GPU_GAIN
            prefill_gain = gain if weak_gpu else gain / 10
            yield Offer(
                "none", "the CPU alone may be faster", prefill_gain, gain, together=reset_placement
            )
        for device in situation.devices if len(situation.devices) > 1 else ():
            gain = 1.2 if device.free_bytes > situation.loaded.device_bytes else 0.8
            yield Offer(device.id, f"{device.name} alone", gain, gain, together=reset_placement)

    def normalise(self, text: str) -> str:
        return "none" if text.strip().lower() == "none" else text.strip()

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        if not loaded.buffers:
            return None
        return {device.id for device in loaded.devices} == set(str(value).split(",")) - {"none"}
