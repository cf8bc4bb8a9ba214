from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Option
from inferenceos.engines import Loaded
from inferenceos.setup import Value


class Threads(Card):
    """Gain: many times when threads outnumber usable cores; a little on hybrid or wide CPUs.

    Cost: too few threads leave memory bandwidth unused.
    """

    id = "threads"
    setting = "threads that generate tokens"
    acts_on = Acts.CPU
    value_type = Annotated[int, Field(ge=1, le=512)]
    spellings = {"llamacpp": Option("--threads", "-t"), "ollama": Option("num_thread")}
    requires = "some of the model on the CPU"
    quality_risk = Risk.NONE
    treats = ("too_many_threads", "cpu_contention", "cpu_quota", "slow_cores")
    combines_with = ("affinity",)
    automatic = ("default", "-1", "0")

    def applies(self, situation: Situation) -> bool:
        return situation.computes_on_cpu

    def offers(self, situation: Situation) -> Iterable[Offer]:
        now, usable = situation.loaded.threads or 0, situation.machine.usable_threads
        best, *others = situation.thread_counts
        if now > usable:
            yield Offer(best, f"{now} threads share {usable} CPUs", reading=2, generating=2)
        elif now != best:
            gain = max(1.15, best / max(now, 1))
            yield Offer(best, "one thread for each fast core", reading=gain, generating=gain)
        for count in others:
            # On a few cores each one adds bandwidth; on many, the last ones only add waiting.
            gain = 1.12 if count >= 6 else count / best
            # Left alone, the prompt's threads would follow this count down.
            kept = (
                {"prompt_threads": situation.loaded.prompt_threads} if count < now <= usable else {}
            )
            if count != now:
                yield Offer(
                    count, "bandwidth may peak at this count", generating=gain, together=kept
                )

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return matches(value, loaded.threads)
