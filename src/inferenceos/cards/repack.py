from collections.abc import Iterable

from inferenceos.cards._card import Acts, Card, Offer, Risk
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Toggle
from inferenceos.engines import Build, Loaded
from inferenceos.setup import Changes, Value

_OFF_BY_DEFAULT = Toggle("--run-time-repack", "-rtr")


class Repack(Card):
    """Repacked weights usually decode faster. Turning repacking off saves memory, and some builds
    have faster prefill kernels for the original layout.
    """

    id = "repack"
    setting = "repacking the weights in memory for the CPU's SIMD kernels, without changing them"
    acts_on = Acts.CPU
    value_type = bool
    spellings = {"llamacpp": Toggle("--no-repack", "-nr", means=False), "ik": _OFF_BY_DEFAULT}
    requires = "weights of a type that this build repacks, and free memory to hold them"
    quality_risk = Risk.ROUNDING
    treats = ("weights_resident_twice", "paging")
    combines_with = ("tiled_matmul",)

    def applies(self, situation: Situation) -> bool:
        if self._must_be_asked_for(situation.build):
            return _can_copy_weights(situation)
        return situation.loaded.repacked or situation.setup.get(self.id) is False

    def offers(self, situation: Situation) -> Iterable[Offer]:
        must_ask = self._must_be_asked_for(situation.build)
        if not situation.loaded.repacked:
            why = "repacked weights are usually faster"
            yield Offer(must_ask or None, why, prefill=1.3, decode=1.2)
        elif not must_ask:
            yield Offer(False, "the original layout may prefill faster", prefill=1.4, memory=1.5)

    def changes_on_switch_to(self, build: Build, situation: Situation) -> Changes:
        wanted = self._must_be_asked_for(build) and _can_copy_weights(situation)
        return {self.id: wanted or None}

    def _must_be_asked_for(self, build: Build) -> bool:
        return self.spellings.get(build.kind) is _OFF_BY_DEFAULT and build.has_flag("-rtr")

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return None if value or not loaded.buffers else not loaded.repacked


def _can_copy_weights(situation: Situation) -> bool:
    """Repacking on request copies all the weights, and a GPU cannot use the new layout."""
    fits = situation.model.weight_bytes < 0.8 * situation.free_memory_bytes
    return fits and not situation.uses_gpu
