from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Variable


class CudaStreams(Card):
    """Concurrent CUDA streams speed up decode by a few percent when kernels are too small to fill
    the GPU. llama.cpp leaves them off by default.
    """

    id = "cuda_streams"
    setting = "running independent operations in concurrent CUDA streams"
    acts_on = Acts.GPU
    value_type = bool
    spellings = {"llamacpp": Variable("GGML_CUDA_GRAPH_OPT")}
    requires = "the whole model on a CUDA device"
    quality_risk = Risk.ROUNDING

    def applies(self, situation: Situation) -> bool:
        return situation.uses_backend("CUDA") and not situation.computes_on_cpu

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(True, "small kernels leave the GPU idle", decode=1.07)
