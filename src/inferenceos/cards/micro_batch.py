import math
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option
from inferenceos.engines import Loaded
from inferenceos.models.memory import DEFAULT_MICRO_BATCH
from inferenceos.setup import Value

_SIZES = (128, 256, DEFAULT_MICRO_BATCH, 1024, 2048, 4096)


class MicroBatch(Card):
    """Gain: several times the prompt speed when weights travel to a GPU for each pass.

    Cost: a larger pass needs more memory, and falls out of the CPU's caches.
    """

    id = "micro_batch"
    setting = "prompt tokens computed in one pass"
    acts_on = Acts.READING
    value_type = Annotated[int, Field(ge=1, le=1 << 20)]
    spellings = {"llamacpp": Option("--ubatch-size", "-ub"), "ollama": Option("num_batch")}
    quality_risk = Risk.ROUNDING
    treats = ("small_micro_batch",)
    combines_with = ("batch",)
    recheck_after = ("flash_attention",)

    def offers(self, situation: Situation) -> Iterable[Offer]:
        now, prompt = (
            situation.loaded.micro_batch or DEFAULT_MICRO_BATCH,
            situation.demand.longest_prompt,
        )

        def passes(size: int) -> int:
            return math.ceil(prompt / size)

        def cost(size: int) -> float:
            return prompt + passes(size) * situation.batch_overhead_tokens

        for size in _SIZES:
            useful = passes(size) != passes(now) and passes(size) != passes(size // 2)
            if useful and size <= situation.setup.context:
                # One step down, a CPU may keep the pass in its caches, which no arithmetic shows.
                fits_cache = 1.08 if size == now // 2 and not situation.uses_gpu else 1.0
                yield Offer(
                    None if size == DEFAULT_MICRO_BATCH else size,
                    f"{passes(size)} passes over the longest prompt, not {passes(now)}",
                    reading=cost(now) / cost(size) * fits_cache,
                    memory=1.05 if size < now else 1.0,
                    together={"batch": size} if size > (situation.loaded.batch or size) else {},
                )

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.micro_batch)
