from collections.abc import Iterable
from typing import Literal

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option, for_llama_servers


class Numa(Card):
    """NUMA placement lets each thread read weights from its own node's memory. Pages that are
    already in the page cache stay on the node that first read them.
    """

    id = "numa"
    setting = "how the engine's threads are spread over NUMA nodes"
    acts_on = Acts.CPU
    value_type = Literal["distribute", "isolate", "numactl"]
    spellings = for_llama_servers(Option("--numa"))
    requires = "several NUMA nodes, and some of the model on the CPU"
    quality_risk = Risk.NONE
    treats = ("numa_placement",)
    combines_with = ("threads", "load_mode")
    can_beat_bandwidth_limit = True

    def applies(self, situation: Situation) -> bool:
        return (situation.machine.numa_nodes or 1) > 1 and situation.computes_on_cpu

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer("distribute", "use the bandwidth of every node", decode=1.4)
        one_node = max(1, len(situation.machine.fast_cores) // (situation.machine.numa_nodes or 1))
        yield Offer("isolate", "stay on one node", decode=1.2, together={"threads": one_node})
