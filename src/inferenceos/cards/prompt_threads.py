from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option, for_llama_servers
from inferenceos.engines import Loaded
from inferenceos.setup import Value


class PromptThreads(Card):
    """Prefill is compute-bound, so it can use more cores than decode can. Slow cores can hold up
    the fast ones, however.
    """

    id = "prompt_threads"
    setting = "the number of threads for prefill and draft verification"
    acts_on = Acts.CPU
    value_type = Annotated[int, Field(ge=1, le=512)]
    spellings = for_llama_servers(Option("--threads-batch", "-tb"))
    requires = "some of the model on the CPU"
    quality_risk = Risk.NONE
    treats = ("too_many_threads",)
    recheck_after = ("threads",)
    automatic = ("default", "-1", "0")

    def applies(self, situation: Situation) -> bool:
        return situation.computes_on_cpu

    def offers(self, situation: Situation) -> Iterable[Offer]:
        current, usable = situation.loaded.prompt_threads or 1, situation.machine.usable_threads
        for count in dict.fromkeys((usable, *situation.thread_counts[:2])):
            gain = 2.0 if current > usable else (count / current) ** 0.5
            if count != current:
                yield Offer(count, f"{current} prefill threads run on {usable} CPUs", prefill=gain)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.prompt_threads)
