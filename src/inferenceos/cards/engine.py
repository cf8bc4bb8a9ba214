from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._registry import all_cards
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Spelling, for_llama_servers
from inferenceos.engines.installed import missing_features
from inferenceos.setup import Value


class EngineBuild(Card):
    """Another build can be 4 to 6 times as fast if the current one lacks the CPU's instruction
    sets, and faster still if it adds a GPU backend. It also has different defaults and bugs.
    """

    id = "engine"
    setting = "which build of the engine runs"
    acts_on = Acts.ENGINE
    value_type = str
    spellings = {**for_llama_servers(Spelling()), "ollama": Spelling()}
    requires = "a second engine, installed or named with --engine"
    quality_risk = Risk.ROUNDING
    treats = ("engine_missing_cpu_features", "gpu_unused", "blas_backend")
    can_beat_bandwidth_limit = True
    automatic = ()

    def applies(self, situation: Situation) -> bool:
        return len(situation.builds) > 1

    def offers(self, situation: Situation) -> Iterable[Offer]:
        current_lacks_features = bool(missing_features(situation.build, situation.machine))
        for build in situation.builds:
            worse = missing_features(build, situation.machine) and not current_lacks_features
            gain = 1.0 if worse and not situation.machine.gpus else 4.0
            together: dict[str, Value | None] = {}
            for card in all_cards().values() if build.kind != situation.build.kind else ():
                together |= card.changes_on_switch_to(build, situation)
            yield Offer(build.program, f"the build {build.name}", gain, gain, together=together)

    def normalise(self, text: str) -> str:
        return text
