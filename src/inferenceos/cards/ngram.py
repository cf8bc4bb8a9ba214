import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from inferenceos.cards._card import Acts, Card, ChosenBy, Offer, Risk
from inferenceos.cards._drafting import TYPE
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import (
    Arguments,
    FlagValues,
    Spelling,
    for_llama_servers,
    take,
    take_item,
)
from inferenceos.engines import Build, Loaded
from inferenceos.errors import BadInput, Unsupported
from inferenceos.setup import Value

# These are in the order in which the engine tries them.
METHODS = ("simple", "map-k", "map-k4v", "mod", "cache")
_PART = re.compile(rf"({'|'.join(METHODS)})(?::([1-9]\d{{0,2}}):([1-9]\d{{0,2}})(?::(\d+))?)?")
_SHARED_SIZES = ("--spec-ngram-size-n", "--spec-ngram-size-m")
_MOD_SIZES = ("--spec-ngram-mod-n-match", "--spec-ngram-mod-n-max", "--spec-ngram-mod-n-min")


class Lookup(NamedTuple):
    """One n-gram method with its sizes.

    It finds the last `match` tokens earlier in the text, and drafts up to `length` of the tokens
    that followed them. For the method "mod", `least` is the minimum length of a draft.
    """

    method: str
    match: int = 0
    length: int = 0
    least: int = 0

    def __str__(self) -> str:
        return ":".join([self.method, *map(str, self[1 : 1 + len(_size_flags(self.method))])])


def lookups(value: Value) -> list[Lookup]:
    """Parse a value of the form METHOD[:MATCH:LENGTH[:LEAST]], or several joined by "+"."""
    found = []
    for part in str(value).split("+"):
        if not (match := _PART.fullmatch(part)):
            raise BadInput(f"ngram is {value!r}. Write it like simple:3:15, with one of {METHODS}.")
        sizes = [int(size) for size in match.groups()[1:] if size] or _default_sizes(match[1])
        found.append(Lookup(match[1], *sizes))
    return sorted(found, key=lambda lookup: METHODS.index(lookup.method))


def _default_sizes(method: str) -> list[int]:
    return {"mod": [24, 64, 48], "cache": []}.get(method, [12, 48])


def _size_flags(method: str) -> tuple[str, ...]:
    if method in ("mod", "cache"):
        return _MOD_SIZES if method == "mod" else ()
    return f"--spec-ngram-{method}-size-n", f"--spec-ngram-{method}-size-m"


def combines_methods(build: Build) -> bool:
    """Whether the build can use several methods at once. Older builds cannot."""
    return build.flag_takes_list(TYPE)


class _Spelling(Spelling):
    flags = (TYPE, "--spec-default", *_SHARED_SIZES, *(f for m in METHODS for f in _size_flags(m)))

    def write(self, value: Value, build: Build) -> Arguments:
        parts = lookups(value)
        options = {build.flag(TYPE): ",".join(f"ngram-{part.method}" for part in parts)}
        if len(parts) > 1 and not combines_methods(build):
            raise Unsupported("this build takes one n-gram method at a time")
        for part in parts:
            if not build.flag_accepts(TYPE, f"ngram-{part.method}"):
                raise Unsupported(f"this build has no ngram-{part.method}")
            older = () if part.method == "mod" else _SHARED_SIZES
            for index, flag in enumerate(_size_flags(part.method)):
                options[build.flag(flag, *older[index : index + 1])] = str(part[1 + index])
        return Arguments(options)

    def read(self, given: FlagValues) -> str | None:
        methods = [method for method in METHODS if take_item(given, TYPE, f"ngram-{method}")]
        if take(given, "--spec-default") is not None and "mod" not in methods:
            methods.append("mod")
        parts = []
        for method in methods:
            sizes = zip(
                _size_flags(method), (*_SHARED_SIZES, ""), _default_sizes(method), strict=False
            )
            parts.append(
                ":".join([method, *(take(given, a, b) or str(size) for a, b, size in sizes)])
            )
        return "+".join(parts) or None


class Ngram(Card):
    """N-gram drafting makes decode 2 to 4 times as fast when answers repeat their prompt, as edits
    do. Rejected drafts waste work, which can slow down open-ended chat.
    """

    id = "ngram"
    setting = "speculative decoding from n-gram matches in earlier text"
    acts_on = Acts.GENERATION
    value_type = str
    spellings = for_llama_servers(_Spelling())
    quality_risk = Risk.ROUNDING
    treats = ("speculation_losing",)
    chosen_by = ChosenBy.SIMULATION
    combines_with = ("draft",)
    recheck_after = ("engine", "repack", "flash_attention", "prompt_threads")
    can_beat_bandwidth_limit = True
    automatic = ("default", "none", "off")

    def offers(self, situation: Situation) -> Iterable[Offer]:
        # A draft of n tokens is verified in a batch of n + 1, and kernels favour multiples of 4.
        sizes = list(itertools.product((2, 3, 4, 6, 8, 12), (1, 3, 7, 11, 15, 23, 31, 47, 63)))
        simple = [Lookup("simple", match, length) for match, length in sizes if length >= match]
        maps = [Lookup(method, *size) for method in ("map-k", "map-k4v") for size in sizes]
        mods = [Lookup("mod", *size, least) for size in sizes for least in (0, size[1])]
        # Pair two methods: a long draft after a long match, else a short draft after a short one.
        pairs = itertools.product(
            [each for each in simple if each.match >= 6 and each.length in (15, 31, 47, 63)],
            [Lookup("mod", *size) for size in itertools.product((2, 3, 4), (3, 7, 11, 15))],
        )
        singles = [*simple, *maps, *mods, *lookups("mod"), Lookup("cache")]
        for value in [*map(str, singles), *(f"{long}+{short}" for long, short in pairs)]:
            yield Offer(value, "answers may repeat earlier text", decode=1.5)

    def normalise(self, text: str) -> str:
        return "+".join(map(str, lookups(text.strip().lower())))

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        if loaded.drafters is None:
            return loaded.speculating
        return all(f"ngram-{part.method}" in loaded.drafters for part in lookups(value))
