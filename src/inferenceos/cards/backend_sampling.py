from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Toggle


class BackendSampling(Card):
    """Gain: the scores of the whole vocabulary stay on the GPU, which counts when tokens are quick.

    Cost: the engine marks it as experimental.
    """

    id = "backend_sampling"
    setting = "choosing each token on the GPU"
    acts_on = Acts.GPU
    value_type = bool
    spellings = {"llamacpp": Toggle("--backend-sampling", "-bs")}
    requires = "the whole model on a GPU"
    quality_risk = Risk.ROUNDING

    def applies(self, situation: Situation) -> bool:
        return not situation.computes_on_cpu

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(True, "saves a copy to the host for each token", generating=1.1)
