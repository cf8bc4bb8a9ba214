from collections.abc import Iterable
from typing import Literal

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Arguments, FlagValues, Spelling, take
from inferenceos.engines import Build
from inferenceos.setup import Value

_FLAGS = {"attention": ("--merge-qkv", "-mqkv"), "experts": ("--merge-up-gate-experts", "-muge")}


class _Spelling(Spelling):
    flags = tuple(flag for spellings in _FLAGS.values() for flag in spellings)

    def write(self, value: Value, build: Build) -> Arguments:
        return Arguments({build.flag(*_FLAGS[part]): None for part in str(value).split("+")})

    def read(self, given: FlagValues) -> str | None:
        parts = [part for part, flags in _FLAGS.items() if take(given, *flags) is not None]
        return "+".join(parts) or None


class MergeTensors(Card):
    """One large matrix product in place of two or three makes the threads wait for each other less
    often, which matters with many threads. The weights must be copied rather than mapped.
    """

    id = "merge_tensors"
    setting = "merging each layer's Q, K and V weights, or its experts' up and gate weights"
    acts_on = Acts.CPU
    value_type = Literal["attention", "experts", "attention+experts"]
    spellings = {"ik": _Spelling()}
    requires = "free memory to hold the weights"
    quality_risk = Risk.ROUNDING

    def applies(self, situation: Situation) -> bool:
        return situation.model.weight_bytes < 0.8 * situation.free_memory_bytes

    def offers(self, situation: Situation) -> Iterable[Offer]:
        gain = 1.05 if (situation.loaded.threads or 1) >= 8 else 1.01
        why = "fewer and larger matrix products"
        yield Offer("attention", why, gain, gain)
        if situation.model.number("expert_count") > 1:
            yield Offer("attention+experts", why, prefill=1.1, decode=gain)
