from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, ChosenBy, Offer, Risk
from inferenceos.cards._drafting import LENGTH, TYPE
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Arguments, FlagValues, Spelling, take, take_item
from inferenceos.engines import Build, Loaded
from inferenceos.errors import Unsupported
from inferenceos.setup import Value

_METHOD = "draft-mtp"


class _Spelling(Spelling):
    flags = (TYPE, *LENGTH)

    def write(self, value: Value, build: Build) -> Arguments:
        if not build.flag_accepts(TYPE, _METHOD):
            raise Unsupported(f"this build has no {_METHOD}")
        return Arguments({TYPE: _METHOD, build.flag(*LENGTH): str(value)})

    def read(self, given: FlagValues) -> str | None:
        if not take_item(given, TYPE, _METHOD):
            return None
        return take(given, *LENGTH) or "3"


class _Ik(Spelling):
    flags = ("--multi-token-prediction", "-mtp", *LENGTH)

    def write(self, value: Value, build: Build) -> Arguments:
        return Arguments({build.flag(*self.flags[:2]): None, build.flag(*LENGTH): str(value)})

    def read(self, given: FlagValues) -> str | None:
        return None if take(given, *self.flags[:2]) is None else take(given, *LENGTH) or "16"


class DraftHeads(Card):
    """The model's own multi-token prediction (MTP) heads speed up decode without a second model.
    They slow prefill, take memory, and waste work on unpredictable text.
    """

    id = "draft_heads"
    setting = "how many tokens the model's own multi-token prediction heads draft"
    acts_on = Acts.GENERATION
    value_type = Annotated[int, Field(ge=1, le=64)]
    spellings = {"llamacpp": _Spelling(), "ik": _Ik()}
    requires = "a model whose file holds multi-token prediction heads"
    quality_risk = Risk.ROUNDING
    treats = ("speculation_losing",)
    chosen_by = ChosenBy.SIMULATION
    combines_with = ("ngram",)
    can_beat_bandwidth_limit = True

    def applies(self, situation: Situation) -> bool:
        return situation.model.head_layers > 0

    def offers(self, situation: Situation) -> Iterable[Offer]:
        # The heads need the model's hidden state, so they cannot be simulated and must be timed.
        for length, gain in ((3, 1.5), (2, 1.4), (1, 1.3)):
            yield Offer(length, "the model has multi-token heads", decode=gain)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return loaded.speculating if loaded.drafters is None else _METHOD in loaded.drafters
