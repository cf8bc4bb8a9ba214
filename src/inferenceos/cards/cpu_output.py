from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, ChosenBy, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Arguments, Spelling
from inferenceos.cards._tensors import OVERRIDE
from inferenceos.engines import Build
from inferenceos.setup import Value


class _Spelling(Spelling):
    flags = (OVERRIDE,)

    def write(self, value: Value, build: Build) -> Arguments:
        return Arguments({build.flag(OVERRIDE): r"^output\.weight=CPU"} if value else {})


class CpuOutput(Card):
    """Prefill needs the output layer only for the last token, so its GPU memory can be better spent
    on other layers. Decode then reads the whole output layer from host memory for every token.
    """

    id = "cpu_output"
    setting = "keeping the output layer on the CPU"
    acts_on = Acts.GPU
    value_type = bool
    spellings = {"llamacpp": _Spelling()}
    requires = "a model too large for the GPU, whose output layer is not tied to its embeddings"
    quality_risk = Risk.ROUNDING
    chosen_by = ChosenBy.PLACEMENT
    combines_with = ("cpu_ffn", "gpu_layers")

    def applies(self, situation: Situation) -> bool:
        names = (tensor.name for tensor in situation.model.tensors)
        return situation.splits_model and "output.weight" in names

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(True, "prefill hardly uses the output layer", prefill=1.02)
