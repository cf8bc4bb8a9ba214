from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option, for_llama_servers
from inferenceos.engines import Loaded
from inferenceos.setup import Value


class Threads(Card):
    """Lowering the count makes decode many times as fast if threads outnumber the usable cores, and
    slightly faster on hybrid or many-core CPUs. Too few leave memory bandwidth unused.
    """

    id = "threads"
    setting = "the number of threads for decode"
    acts_on = Acts.CPU
    value_type = Annotated[int, Field(ge=1, le=512)]
    spellings = {**for_llama_servers(Option("--threads", "-t")), "ollama": Option("num_thread")}
    requires = "some of the model on the CPU"
    quality_risk = Risk.NONE
    treats = ("too_many_threads", "cpu_contention", "cpu_quota", "slow_cores")
    combines_with = ("affinity",)
    automatic = ("default", "-1", "0")

    def applies(self, situation: Situation) -> bool:
        return situation.computes_on_cpu

    def offers(self, situation: Situation) -> Iterable[Offer]:
        current, usable = situation.loaded.threads or 0, situation.machine.usable_threads
        best, *others = situation.thread_counts
        if current > usable:
            yield Offer(best, f"{current} threads share {usable} CPUs", prefill=2, decode=2)
        elif current != best:
            gain = max(1.15, best / max(current, 1))
            yield Offer(best, "one thread for each fast core", prefill=gain, decode=gain)
        for count in others:
            # With few cores, each adds bandwidth. With many, the last may add only waiting.
            gain = count / best
            if count >= 6:
                gain = 1.12 * min(1, situation.bandwidth_at(count) / situation.bandwidth_at(best))
            # Prefill threads default to the decode count, so keep them from dropping with it.
            keep_prefill = (
                {"prompt_threads": situation.loaded.prompt_threads}
                if count < current <= usable
                else {}
            )
            if count != current:
                yield Offer(
                    count,
                    "bandwidth may peak at this count",
                    decode=gain,
                    together=keep_prefill,
                )

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.threads)
