import math
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option, for_llama_servers
from inferenceos.engines import Loaded
from inferenceos.models.memory import DEFAULT_MICRO_BATCH
from inferenceos.setup import Value

_SIZES = (128, 256, DEFAULT_MICRO_BATCH, 1024, 2048, 4096)


class MicroBatch(Card):
    """A larger ubatch can make prefill several times as fast when weights are copied to a GPU for
    each pass. It needs more memory, and may no longer fit in the CPU's caches.
    """

    id = "micro_batch"
    setting = "the ubatch size: prompt tokens computed in one forward pass"
    acts_on = Acts.READING
    value_type = Annotated[int, Field(ge=1, le=1 << 20)]
    spellings = {**for_llama_servers(Option("--ubatch-size", "-ub")), "ollama": Option("num_batch")}
    quality_risk = Risk.ROUNDING
    treats = ("small_micro_batch",)
    combines_with = ("batch",)
    recheck_after = ("flash_attention",)

    def offers(self, situation: Situation) -> Iterable[Offer]:
        current = situation.loaded.micro_batch or DEFAULT_MICRO_BATCH
        prompt_tokens = situation.demand.longest_prompt

        def passes(size: int) -> int:
            return math.ceil(prompt_tokens / size)

        def cost(size: int) -> float:
            return prompt_tokens + passes(size) * situation.batch_overhead_tokens

        for size in _SIZES:
            # Skip a size if the current size, or one half as large, needs the same number of
            # passes.
            useful = passes(size) != passes(current) and passes(size) != passes(size // 2)
            if useful and size <= situation.setup.context:
                # Half the current size may fit in the CPU's caches, which `cost` does not model.
                fits_cache = 1.08 if size == current // 2 and not situation.uses_gpu else 1.0
                yield Offer(
                    None if size == DEFAULT_MICRO_BATCH else size,
                    f"{passes(size)} passes over the longest prompt, not {passes(current)}",
                    prefill=cost(current) / cost(size) * fits_cache,
                    memory=1.05 if size < current else 1.0,
                    together={"batch": size} if size > (situation.loaded.batch or size) else {},
                )

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.micro_batch)
