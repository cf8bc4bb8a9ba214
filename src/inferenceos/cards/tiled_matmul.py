from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Variable


class TiledMatmul(Card):
    """Turning the tiled kernels off can make small batches cheaper, which helps short drafts.
    Prefill becomes slower.
    """

    id = "tiled_matmul"
    setting = "using the tiled CPU kernels for batched matrix products"
    acts_on = Acts.CPU
    value_type = bool
    spellings = {"llamacpp": Variable("GGML_CPU_TILED_MM", means=False)}
    requires = "K-quantised weights on the CPU"
    quality_risk = Risk.ROUNDING
    recheck_after = ("repack",)

    def applies(self, situation: Situation) -> bool:
        return situation.computes_on_cpu and situation.model.main_type.endswith("_k")

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(False, "the tiled kernels may not suit this CPU")
