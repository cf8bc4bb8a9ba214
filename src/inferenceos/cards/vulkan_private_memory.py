from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Variable


class VulkanPrivateMemory(Card):
    """Gain: several times the speed where Resizable BAR is off.

    Cost: uploads take an extra copy.
    """

    id = "vulkan_private_memory"
    setting = "using only GPU memory that the host cannot address"
    acts_on = Acts.GPU
    value_type = bool
    spellings = {"llamacpp": Variable("GGML_VK_DISABLE_HOST_VISIBLE_VIDMEM")}
    requires = "a Vulkan device with memory of its own"
    quality_risk = Risk.NONE
    treats = ("slow_gpu_memory",)

    def applies(self, situation: Situation) -> bool:
        return situation.uses_backend("Vulkan") and not situation.machine.unified_memory

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(True, "Resizable BAR may be off", generating=1.3)
