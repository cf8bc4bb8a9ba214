from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option, for_llama_servers
from inferenceos.engines import Loaded
from inferenceos.models.memory import DEFAULT_BATCH
from inferenceos.setup import Value


class Batch(Card):
    """A small batch size silently caps the ubatch size, so raising it can speed up prefill. With a
    larger batch, other requests wait longer for their turn.
    """

    id = "batch"
    setting = "the batch size: prompt tokens that the server submits at once"
    acts_on = Acts.READING
    value_type = Annotated[int, Field(ge=1, le=1 << 20)]
    spellings = for_llama_servers(Option("--batch-size", "-b"))
    requires = "a current batch size below the engine's default of 2048"
    quality_risk = Risk.ROUNDING
    treats = ("small_micro_batch",)
    combines_with = ("micro_batch",)

    def applies(self, situation: Situation) -> bool:
        return int(situation.setup.get(self.id) or DEFAULT_BATCH) < DEFAULT_BATCH

    def offers(self, situation: Situation) -> Iterable[Offer]:
        yield Offer(None, "the default batch size allows a larger ubatch", prefill=1.2)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.batch)
