from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Toggle


class OpOffload(Card):
    """The engine normally copies host weights to the GPU for prefill, which can take longer than
    computing a short prompt on the CPU. With that off, long prompts run at the CPU's speed too.
    """

    id = "op_offload"
    setting = "copying host weights to the GPU for each large batch"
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
            yield Offer(None, "the GPU prefills long prompts faster", prefill=3)
        else:
            gain = min(2.0, 128 / situation.demand.longest_prompt)
            yield Offer(False, "short prompts may not repay copying the weights", prefill=gain)
