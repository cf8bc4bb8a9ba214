from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Toggle
from inferenceos.engines import Loaded
from inferenceos.setup import Value


class PinnedMemory(Card):
    """Weights in pinned memory are copied to the GPU faster, which speeds up prefill. Without it,
    the CPU can repack its weights and decode faster, but it must then prefill those layers itself.
    """

    id = "pinned_memory"
    setting = "keeping copied host weights in pinned memory, which the GPU reads directly"
    acts_on = Acts.MEMORY
    value_type = bool
    spellings = {"llamacpp": Toggle("--no-host", means=False)}
    requires = "weights on both the GPU and the host"
    quality_risk = Risk.ROUNDING
    combines_with = ("load_mode",)

    def applies(self, situation: Situation) -> bool:
        return situation.uses_gpu and situation.computes_on_cpu

    def offers(self, situation: Situation) -> Iterable[Offer]:
        if situation.setup.get(self.id) is False:
            yield Offer(None, "pinned weights reach the GPU faster", prefill=3, decode=0.9)
        else:
            yield Offer(False, "repacked weights decode faster", prefill=0.3, decode=1.15)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        pinned = any(b.use == "weights" and b.place.endswith("_Host") for b in loaded.buffers)
        return None if value or not loaded.buffers else not pinned
