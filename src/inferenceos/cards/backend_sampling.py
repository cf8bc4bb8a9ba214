from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Toggle


class BackendSampling(Card):
    """Sampling on the GPU avoids copying the logits to the host, which matters when decode is fast.
    llama.cpp marks it as experimental.
    """

    id = "backend_sampling"
    setting = "sampling tokens on the GPU"
    acts_on = Acts.GPU
    value_type = bool
    spellings = {"llamacpp": Toggle("--backend-sampling", "-bs")}
    requires = "the whole model on a GPU"
    quality_risk = Risk.ROUNDING

    def applies(self, situation: Situation) -> bool:
        return not situation.computes_on_cpu

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(True, "avoids copying each token's logits to the host", decode=1.1)
