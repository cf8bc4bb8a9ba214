from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Spelling
from inferenceos.engines.installed import missing_features


class EngineBuild(Card):
    """Gain: 4 to 6 times when the build in use lacks the CPU's instructions; more with a GPU
    backend.

    Cost: another build has other defaults, and other bugs.
    """

    id = "engine"
    setting = "which build of the engine runs"
    acts_on = Acts.ENGINE
    value_type = str
    spellings = {"llamacpp": Spelling(), "ollama": Spelling()}
    requires = "a second engine, installed or named with --engine"
    quality_risk = Risk.ROUNDING
    treats = ("engine_missing_cpu_features", "gpu_unused", "blas_backend")
    reads_less = True
    automatic = ()

    def applies(self, situation: Situation) -> bool:
        return len(situation.builds) > 1

    def offers(self, situation: Situation) -> Iterable[Offer]:
        poor = bool(missing_features(situation.build, situation.machine))
        for build in situation.builds:
            worse = missing_features(build, situation.machine) and not poor
            gain = 1.0 if worse and not situation.machine.gpus else 4.0
            yield Offer(build.program, f"the build {build.name}", reading=gain, generating=gain)

    def normalise(self, text: str) -> str:
        return text
