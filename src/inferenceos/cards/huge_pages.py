from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._registry import all_cards
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Arguments, Spelling, for_llama_servers
from inferenceos.engines import Build
from inferenceos.errors import Unsupported
from inferenceos.machine import host
from inferenceos.setup import Value


class _Spelling(Spelling):
    variables = tuple(host.huge_page_environment())

    def write(self, value: Value, build: Build) -> Arguments:
        if not self.variables:
            raise Unsupported("this system does not give huge pages on request")
        return Arguments(environment=host.huge_page_environment() if value else {})


class HugePages(Card):
    """Huge pages reduce TLB misses during decode, which matters most in a virtual machine. The
    weights must be copied rather than mapped, so each load takes longer.
    """

    id = "huge_pages"
    setting = "using huge pages for the engine's memory"
    acts_on = Acts.MEMORY
    value_type = bool
    spellings = for_llama_servers(_Spelling())
    requires = "weights on the host, and free memory to hold them"
    quality_risk = Risk.NONE
    combines_with = ("load_mode",)
    can_beat_bandwidth_limit = True

    def applies(self, situation: Situation) -> bool:
        return all_cards()["load_mode"].applies(situation)

    def offers(self, situation: Situation) -> Iterable[Offer]:
        why = "copied weights can use huge pages, which a mapped file cannot"
        # With a GPU, the copy is in pinned memory, whose page size the driver chooses.
        gain = 1.0 if situation.uses_gpu else 1.08
        yield Offer(True, why, decode=gain, together={"load_mode": "none"})
