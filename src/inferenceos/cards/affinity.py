from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Arguments, FlagValues, Spelling, take
from inferenceos.engines import Build, Loaded
from inferenceos.setup import Value


class _Spelling(Spelling):
    flags = ("--cpu-mask", "-C", "--cpu-strict")

    def write(self, value: Value, build: Build) -> Arguments:
        return Arguments({build.flag("--cpu-mask"): str(value), build.flag("--cpu-strict"): "1"})

    def read(self, given: FlagValues) -> str | None:
        # A mask without --cpu-strict is a different setting, so it is passed on unchanged.
        if given.get("--cpu-strict") == "1" and (mask := take(given, "--cpu-mask", "-C")):
            take(given, "--cpu-strict")
            return mask
        return None


class Affinity(Card):
    """Pinning keeps threads off efficiency cores, and keeps two threads from sharing a core.
    However, a pinned thread cannot move away from a busy core.
    """

    id = "affinity"
    setting = "pinning each engine thread to its own fast core"
    acts_on = Acts.CPU
    value_type = Annotated[str, Field(pattern="^(0x)?[0-9a-f]+$")]
    spellings = {"llamacpp": _Spelling()}
    requires = "some of the model on the CPU, and no more threads than fast cores"
    quality_risk = Risk.NONE
    treats = ("slow_cores",)
    recheck_after = ("threads",)

    def applies(self, situation: Situation) -> bool:
        threads = max(situation.loaded.threads or 1, situation.loaded.prompt_threads or 1)
        return situation.computes_on_cpu and threads <= len(situation.machine.fast_cores)

    def offers(self, situation: Situation) -> Iterable[Offer]:
        allowed = set(situation.machine.allowed_cpus)
        cpus = [min(allowed & set(core.cpus)) for core in situation.machine.fast_cores]
        gain = 1.1 if len(cpus) < len(allowed) else 1.0
        mask = hex(sum(1 << cpu for cpu in cpus))
        yield Offer(mask, f"{len(cpus)} fast cores of {len(allowed)} CPUs", gain, gain)

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return False if loaded.has_complaint("affinity") else None
