from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option
from inferenceos.engines import Loaded
from inferenceos.machine import host
from inferenceos.setup import Value


class Priority(Card):
    """At a higher priority, background work interrupts decode less often. Other programs respond
    more slowly during a request.
    """

    id = "priority"
    setting = "the scheduling priority of the engine's process"
    acts_on = Acts.CPU
    value_type = Annotated[int, Field(ge=-1, le=3)]
    spellings = {"llamacpp": Option("--prio")}
    requires = "a system that lets an ordinary user raise a priority"
    quality_risk = Risk.NONE

    def applies(self, situation: Situation) -> bool:
        return host.may_raise_priority()

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(1, "one step above normal", decode=1.02)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return False if loaded.has_complaint("priority") else None
