from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Toggle
from inferenceos.engines import Loaded
from inferenceos.setup import Value


class Repack(Card):
    """Repacked weights usually decode faster. Turning repacking off saves memory, and some builds
    have faster prefill kernels for the original layout.
    """

    id = "repack"
    setting = "repacking the weights in memory for the CPU's SIMD kernels, without changing them"
    acts_on = Acts.CPU
    value_type = bool
    spellings = {"llamacpp": Toggle("--no-repack", "-nr", means=False)}
    requires = "weights of a type that this build repacks"
    quality_risk = Risk.ROUNDING
    treats = ("weights_resident_twice", "paging")
    combines_with = ("tiled_matmul",)

    def applies(self, situation: Situation) -> bool:
        return situation.loaded.repacked or situation.setup.get(self.id) is False

    def offers(self, situation: Situation) -> Iterable[Offer]:
        if situation.loaded.repacked:
            yield Offer(False, "the original layout may prefill faster", reading=1.4, memory=1.5)
        else:
            yield Offer(None, "repacked weights are usually faster", reading=1.3, generating=1.2)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return None if value or not loaded.buffers else not loaded.repacked
