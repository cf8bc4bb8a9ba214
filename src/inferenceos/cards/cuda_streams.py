from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Variable


class CudaStreams(Card):
    """Gain: a few percent of generation, where kernels are too small to fill the GPU.

    Cost: the engine leaves it off by default.
    """

    id = "cuda_streams"
    setting = "running a token's independent operations side by side on an NVIDIA GPU"
    acts_on = Acts.GPU
    value_type = bool
    spellings = {"llamacpp": Variable("GGML_CUDA_GRAPH_OPT")}
    requires = "the whole model on a CUDA device"
    quality_risk = Risk.ROUNDING

    def applies(self, situation: Situation) -> bool:
        return situation.uses_backend("CUDA") and not situation.computes_on_cpu

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(True, "small kernels leave the GPU idle", generating=1.07)
