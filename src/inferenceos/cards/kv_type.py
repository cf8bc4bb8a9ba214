from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Arguments, FlagValues, Spelling, for_llama_servers, take
from inferenceos.engines import Build, Loaded
from inferenceos.errors import Unsupported
from inferenceos.models.memory import CACHE_TYPES, head_sizes, kv_heads
from inferenceos.setup import Value

_TYPE = "|".join(CACHE_TYPES)
# Kernels for a q8_0 cache save about this share of attention's time in prefill.
_Q8_PREFILL_SAVING = 0.4
_KEY, _VALUE = ("--cache-type-k", "-ctk"), ("--cache-type-v", "-ctv")


def key_and_value(value: Value) -> tuple[str, str]:
    """Return the K and V cache types from a value such as "q8_0" (both) or "q8_0/f16"."""
    k_type, _, v_type = str(value).partition("/")
    return k_type, v_type or k_type


class _Spelling(Spelling):
    flags = (*_KEY, *_VALUE)

    def write(self, value: Value, build: Build) -> Arguments:
        k_type, v_type = key_and_value(value)
        return Arguments({build.flag(*_KEY): k_type, build.flag(*_VALUE): v_type})

    def read(self, given: FlagValues) -> str | None:
        k_type, v_type = take(given, *_KEY) or "f16", take(given, *_VALUE) or "f16"
        if k_type == v_type == "f16":
            return None
        return k_type if k_type == v_type else f"{k_type}/{v_type}"


class _Ollama(Spelling):
    variables = ("OLLAMA_KV_CACHE_TYPE", "OLLAMA_FLASH_ATTENTION")

    def write(self, value: Value, build: Build) -> Arguments:
        if value not in ("f16", "q8_0", "q4_0"):
            raise Unsupported(f"Ollama has no {value} cache")
        # Ollama ignores the cache type unless flash attention is on.
        return Arguments(environment=dict(zip(self.variables, (str(value), "1"), strict=True)))

    def read(self, given: FlagValues) -> str | None:
        text = (take(given, self.variables[0]) or "").lower()
        return text if text in ("q8_0", "q4_0") else None


class KvType(Card):
    """q8_0 halves the size of the KV cache, and so the bytes that attention reads for each token.
    Dequantising takes time, above all during prefill on a CPU, unless the engine has no need to.
    """

    id = "kv_type"
    setting = "the data type of the KV cache"
    acts_on = Acts.CACHE
    value_type = Annotated[str, Field(pattern=f"^({_TYPE})(/({_TYPE}))?$")]
    spellings = {**for_llama_servers(_Spelling()), "ollama": _Ollama()}
    requires = "attention heads whose size is a multiple of 32"
    quality_risk = Risk.LOSSY
    treats = ("cpu_fallback", "vram_limited", "memory_pressure", "long_prompts")
    conflicts_with = {"flash_attention": False}
    can_beat_bandwidth_limit = True

    def applies(self, situation: Situation) -> bool:
        return all(size % 32 == 0 for size in head_sizes(situation.model))

    def offers(self, situation: Situation) -> Iterable[Offer]:
        if situation.setup.get(self.id):
            yield Offer(None, "f16 has the fastest kernels", prefill=1.2, decode=1.05)
        cache, features = situation.loaded.size_of("cache"), situation.build.cpu_features or ()
        # Without half-precision instructions, converting f16 takes most of attention's time.
        in_software = not situation.uses_gpu and not {"F16C", "NEON"} & set(features)
        is_direct = situation.build.capabilities.has_q8_attention and not situation.uses_gpu
        yield Offer(
            "q8_0",
            "this build converts f16 in software" if in_software else "half as much cache to read",
            prefill=1 / (1 - is_direct * _Q8_PREFILL_SAVING * _prefill_attention_share(situation)),
            decode=1 / (1 - situation.attention_share * (0.8 if in_software else 0.3)),
            memory=1 + cache / 2 / (situation.model.weight_bytes + cache / 2),
        )

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(key_and_value(value), loaded.cache_types)


def _prefill_attention_share(situation: Situation) -> float:
    """Return attention's share of the operations that prefill the workload's longest prompt."""
    model = situation.model
    layers = sum(map(bool, kv_heads(model)))
    width = model.number("attention.head_count") * sum(head_sizes(model))
    # On average a token attends to half of the prompt, with a multiply and an add for each element.
    attention = layers * width * situation.demand.longest_prompt
    return attention / (attention + model.operations_per_token or 1)
