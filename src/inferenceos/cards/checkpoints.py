from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option, for_llama_servers
from inferenceos.engines import Loaded
from inferenceos.models.memory import recurrent_layers, windowed_layers
from inferenceos.setup import Value

_ENGINE_DEFAULT, _MAX = 32, 4096


class Checkpoints(Card):
    """A sliding-window or recurrent cache can be rewound only to a checkpoint, which saves a
    follow-up turn from prefilling the whole history. Each costs host memory and time to copy.
    """

    id = "checkpoints"
    setting = "checkpoints per slot, for rewinding a sliding-window or recurrent cache"
    acts_on = Acts.CACHE
    value_type = Annotated[int, Field(ge=0, le=_MAX)]
    spellings = for_llama_servers(Option("--ctx-checkpoints", "-ctxcp", "--swa-checkpoints"))
    requires = "a model with sliding-window or recurrent layers"
    quality_risk = Risk.ROUNDING
    treats = ("growing_caches", "prompt_cache_misses")

    def applies(self, situation: Situation) -> bool:
        return any(windowed_layers(situation.model)) or any(recurrent_layers(situation.model))

    def offers(self, situation: Situation) -> Iterable[Offer]:
        current = situation.setup.get(self.id)
        is_lowered = self.caches_more(current, None)
        gain = situation.demand.gain_from_caching(if_unknown=2 if is_lowered else 1)
        if situation.demand.reuses_prompts and gain > 1:
            more = None if is_lowered else min(2 * int(current or _ENGINE_DEFAULT), _MAX)
            yield Offer(more, "this workload reuses prompt prefixes", prefill=gain)
        yield Offer(4, "a few checkpoints cover recent turns", prefill=1.02, memory=1.2)

    def caches_more(self, old: Value | None, new: Value | None) -> bool:
        return int(_ENGINE_DEFAULT if new is None else new) > int(
            _ENGINE_DEFAULT if old is None else old
        )

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.checkpoints)
