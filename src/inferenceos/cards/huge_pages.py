from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._registry import all_cards
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Arguments, Spelling
from inferenceos.engines import Build
from inferenceos.errors import Unsupported
from inferenceos.machine import host
from inferenceos.setup import Value


class _Spelling(Spelling):
    variables = tuple(host.huge_page_environment())

    def write(self, value: Value, build: Build) -> Arguments:
        if not self.variables:
            raise Unsupported("this system has no huge pages to ask for")
        return Arguments(environment=host.huge_page_environment() if value else {})


class HugePages(Card):
    """Gain: fewer address translations for each token, which counts most in a virtual machine.

    Cost: the weights must be copied, so each load takes longer.
    """

    id = "huge_pages"
    setting = "asking for huge pages for the engine's own memory"
    acts_on = Acts.MEMORY
    value_type = bool
    spellings = {"llamacpp": _Spelling()}
    requires = "weights on the host, and free memory to hold them"
    quality_risk = Risk.NONE
    combines_with = ("load_mode",)
    reads_less = True

    def applies(self, situation: Situation) -> bool:
        return all_cards()["load_mode"].applies(situation)

    def offers(self, situation: Situation) -> Iterable[Offer]:
        why = "a mapped file cannot have huge pages, but a copy can"
        # Beside a GPU the copy is pinned, and the driver picks its pages.
        gain = 1.0 if situation.uses_gpu else 1.08
        yield Offer(True, why, generating=gain, together={"load_mode": "none"})
