from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Variable


class VulkanPrivateMemory(Card):
    """Avoiding host-visible GPU memory is several times as fast when Resizable BAR is off. Each
    upload then takes an extra copy.
    """

    id = "vulkan_private_memory"
    setting = "avoiding host-visible GPU memory on Vulkan"
    acts_on = Acts.GPU
    value_type = bool
    spellings = {"llamacpp": Variable("GGML_VK_DISABLE_HOST_VISIBLE_VIDMEM")}
    requires = "a Vulkan device with dedicated memory"
    quality_risk = Risk.NONE
    treats = ("slow_gpu_memory",)

    def applies(self, situation: Situation) -> bool:
        return situation.uses_backend("Vulkan") and not situation.machine.unified_memory

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(True, "Resizable BAR may be off", decode=1.3)
