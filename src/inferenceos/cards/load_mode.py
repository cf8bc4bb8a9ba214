from collections.abc import Iterable
from typing import Literal

from inferenceos.cards._card import Acts, Card, Offer, Risk, matches
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Arguments, FlagValues, Spelling, for_llama_servers, take
from inferenceos.engines import Build, Loaded
from inferenceos.errors import Unsupported
from inferenceos.setup import Value

_MODE = ("--load-mode", "-lm")
_OLDER_FLAGS = {
    "none": ("--no-mmap",),
    "mmap": (),
    "mlock": ("--no-mmap", "--mlock"),
    "mmap+mlock": ("--mlock",),
    "dio": ("--direct-io",),
}


class _Spelling(Spelling):
    flags = (*_MODE, "--no-mmap", "--mlock", "--direct-io")

    def write(self, value: Value, build: Build) -> Arguments:
        if build.has_flag(_MODE[0]):
            return Arguments({_MODE[0]: str(value)})
        return Arguments({build.flag(flag): None for flag in _OLDER_FLAGS[str(value)]})

    def read(self, given: FlagValues) -> str | None:
        older = tuple(flag for flag in ("--no-mmap", "--mlock") if take(given, flag) is not None)
        modes = (mode for mode, flags in _OLDER_FLAGS.items() if older and flags == older)
        return take(given, *_MODE) or next(modes, None)


class _Ollama(Spelling):
    flags = ("use_mmap",)

    def write(self, value: Value, build: Build) -> Arguments:
        if value not in ("none", "mmap"):
            raise Unsupported(f"Ollama has no load mode {value}")
        return Arguments({"use_mmap": "on" if value == "mmap" else "off"})


class LoadMode(Card):
    """Unlike mapped weights, copied weights are not evicted from the page cache, are not held twice
    when repacked, and transfer to a GPU faster. Copying makes each load take longer.
    """

    id = "load_mode"
    setting = "whether the weights are mapped from their file or copied into memory"
    acts_on = Acts.MEMORY
    value_type = Literal["none", "mmap", "mlock", "mmap+mlock", "dio"]
    spellings = {**for_llama_servers(_Spelling()), "ollama": _Ollama()}
    requires = "weights on the host, and free memory to hold them"
    quality_risk = Risk.NONE
    treats = ("paging", "weights_resident_twice")
    combines_with = ("huge_pages", "repack")
    automatic = ("default", "auto")

    def applies(self, situation: Situation) -> bool:
        needed = situation.model.weight_bytes - situation.loaded.size_of("weights", on_host=False)
        return situation.computes_on_cpu and needed < 0.8 * situation.free_memory_bytes

    def offers(self, situation: Situation) -> Iterable[Offer]:
        if situation.loaded.mapped is False:
            return
        yield Offer(
            "none",
            "copy the weights instead of mapping them",
            prefill=1.5 if situation.uses_gpu else 1.0,
            decode=1.02,
            memory=1.5 if situation.loaded.repacked else 1.0,
        )

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        if loaded.has_complaint("failed to mlock"):
            return False
        return None if value == "dio" else matches(str(value).startswith("mmap"), loaded.mapped)
