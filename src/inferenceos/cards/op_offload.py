from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Toggle


class OpOffload(Card):
    """Gain: off: a short prompt is read before the weights could have travelled.

    Cost: off: long prompts are read at the CPU's speed.
    """

    id = "op_offload"
    setting = "sending host weights to the GPU for each large batch"
    acts_on = Acts.READING
    value_type = bool
    spellings = {"llamacpp": Toggle("--no-op-offload", means=False)}
    requires = "weights on both the GPU and the host"
    quality_risk = Risk.ROUNDING
    recheck_after = ("load_mode",)

    def applies(self, situation: Situation) -> bool:
        return situation.uses_gpu and situation.computes_on_cpu

    def offers(self, situation: Situation) -> Iterable[Offer]:
        if situation.setup.get(self.id) is False:
            yield Offer(None, "the GPU reads long prompts faster", reading=3)
        else:
            gain = min(2.0, 128 / situation.demand.longest_prompt)
            yield Offer(False, "the journey may cost more than a short prompt", reading=gain)
