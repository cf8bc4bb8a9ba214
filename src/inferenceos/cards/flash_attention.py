from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import (
    Arguments,
    FlagValues,
    Option,
    Spelling,
    for_llama_servers,
    take,
)
from inferenceos.engines import Build, Loaded
from inferenceos.setup import Value


class _Ollama(Spelling):
    variables = ("OLLAMA_FLASH_ATTENTION",)

    def write(self, value: Value, build: Build) -> Arguments:
        return Arguments(environment={self.variables[0]: str(int(value))})

    def read(self, given: FlagValues) -> str | None:
        text = take(given, *self.variables)
        # Ollama treats any other value as true.
        return str(text.lower() not in ("0", "f", "false")) if text else None


class FlashAttention(Card):
    """Flash attention saves memory and speeds up long prefills, but some CPUs decode long contexts
    faster without it. Turning it off needs a far larger compute buffer, and rules out a quantised V
    cache.
    """

    id = "flash_attention"
    setting = "using the flash attention kernel"
    acts_on = Acts.CACHE
    value_type = bool
    spellings = {**for_llama_servers(Option("--flash-attn", "-fa")), "ollama": _Ollama()}
    quality_risk = Risk.ROUNDING
    treats = ("cpu_fallback", "long_prompts")
    automatic = ("default", "auto")

    def offers(self, situation: Situation) -> Iterable[Offer]:
        if not situation.loaded.flash_attention:
            yield Offer(True, "flash attention is off", prefill=1.15, decode=1.05, memory=1.1)
        else:
            can_lose = situation.build.capabilities.flash_attention_can_lose
            gain = 1.1 if can_lose and not situation.uses_gpu else 1.0
            yield Offer(False, "some CPUs are faster without it", prefill=gain, decode=gain)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.flash_attention)
