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
    """Gain: frees room for layers that a prompt needs for every token, and not only its last.

    Cost: each token reads the whole layer from host memory.
    """

    id = "cpu_output"
    setting = "keeping the output layer on the CPU"
    acts_on = Acts.GPU
    value_type = bool
    spellings = {"llamacpp": _Spelling()}
    requires = "a model too large for the GPU, with an output layer of its own"
    quality_risk = Risk.ROUNDING
    chosen_by = ChosenBy.PLACEMENT
    combines_with = ("cpu_ffn", "gpu_layers")

    def applies(self, situation: Situation) -> bool:
        names = (tensor.name for tensor in situation.model.tensors)
        return situation.splits_model and "output.weight" in names

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(True, "prompts hardly use the output layer", reading=1.02)
