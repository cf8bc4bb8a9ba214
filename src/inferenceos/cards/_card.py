"""The base class for cards, and the types that their declarations use."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Any, ClassVar, NamedTuple

from pydantic import TypeAdapter, ValidationError

from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Spelling
from inferenceos.engines import Build, Loaded
from inferenceos.errors import BadInput, Unsupported
from inferenceos.setup import Changes, Value


class Acts(StrEnum):
    """The part of the system that a card changes. Cards for the context or weights are refused."""

    ENGINE = "the engine program"
    CPU = "the CPU"
    GPU = "the GPU"
    MEMORY = "host memory"
    CACHE = "the KV cache"
    READING = "prefill"
    GENERATION = "decode"
    SERVER = "the server's scheduling"
    CONTEXT = "the context size"
    WEIGHTS = "the weights"


class Risk(IntEnum):
    """How much a card can change the answers. The quality gate checks every change regardless."""

    NONE = 0
    ROUNDING = 1
    LOSSY = 2


class ChosenBy(StrEnum):
    """The stage of the search that chooses a card's value."""

    RACE = "race"
    """Offers are timed one at a time against the fastest setup so far."""
    SIMULATION = "simulation"
    """Speculative decoding is simulated, and the best offers are then timed."""
    PLACEMENT = "placement"
    """The GPU placement solver combines offers into a layout that fits in device memory."""


@dataclass(frozen=True)
class Offer:
    """A value that a card proposes to try, with the gains that it expects if the change works.

    Each gain is a factor: 1 is no change, and higher is better.
    """

    value: Value | None
    """The value to try. None goes back to the engine's default."""
    why: str
    """The reason for trying it, which is shown to the user."""
    prefill: float = 1.0
    """The expected speedup of prefill."""
    decode: float = 1.0
    """The expected speedup of decode."""
    memory: float = 1.0
    """The factor by which memory use is expected to shrink."""
    together: Changes = field(default_factory=dict)
    """Changes to other cards that are applied along with this value."""


class Counters(NamedTuple):
    """The engine's totals over one set of requests."""

    cached_tokens: int
    accepted_drafts: int


class Card(ABC):
    """One tunable setting: how to pass it to each engine, and which values to try.

    A subclass's docstring says what the setting can gain and what it costs.
    """

    id: ClassVar[str]
    setting: ClassVar[str]
    """What the card sets, as a phrase for users. The table in docs/cards.md repeats it."""
    acts_on: ClassVar[Acts]
    value_type: ClassVar[Any]
    """The type against which pydantic validates a value."""
    spellings: ClassVar[Mapping[str, Spelling]]
    """For each `Build.kind` that has the setting, how to write the value as flags or variables."""
    quality_risk: ClassVar[Risk]
    requires: ClassVar[str] = "nothing"
    """The condition that `applies` tests. Users see it after the word "needs"."""
    chosen_by: ClassVar[ChosenBy] = ChosenBy.RACE
    treats: ClassVar[tuple[str, ...]] = ()
    """The ids of the diagnosis findings that it may fix. If one is found, the card is tried
    first.
    """
    combines_with: ClassVar[tuple[str, ...]] = ()
    """Cards to try together with this one, when each narrowly failed to win alone."""
    conflicts_with: ClassVar[Mapping[str, Value]] = {}
    """Values of other cards, by id, with which this card is never tried."""
    recheck_after: ClassVar[tuple[str, ...]] = ()
    """If a change to one of these cards is kept, this card's rejected values may be tried again."""
    can_beat_bandwidth_limit: ClassVar[bool] = False
    """Whether it can speed up CPU decode beyond the limit set by the measured memory bandwidth.

    If not, the cost model caps the offers' decode gain at that limit.
    """
    automatic: ClassVar[tuple[str, ...]] = ("default",)
    """The values that a user can type to leave the setting at the engine's default."""

    def applies(self, situation: Situation) -> bool:
        return True

    @abstractmethod
    def offers(self, situation: Situation) -> Iterable[Offer]:
        """Yield the values that are worth trying in this situation."""

    def changes_on_switch_to(self, build: Build, situation: Situation) -> Changes:
        """Return the change to apply along with a switch to another kind of engine, if any.

        Repacking is turned on in this way, so that the new engine is not judged on a poor default.
        """
        return {}

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        """Whether the engine applied the value, or None if the engine does not report it."""
        return None

    def did_nothing(
        self, old: Value | None, new: Value | None, before: Counters, after: Counters
    ) -> bool:
        """Whether the engine's counters prove that the change from `old` to `new` did nothing.

        That is so if speculative decoding had no draft accepted, or if a change to prompt caching
        led to no more cached tokens.
        """
        needs_accepted_drafts = self.chosen_by == ChosenBy.SIMULATION and new is not None
        needs_more_cache_hits = self.caches_more(old, new)
        return (needs_accepted_drafts and not after.accepted_drafts) or (
            needs_more_cache_hits and after.cached_tokens <= before.cached_tokens
        )

    def caches_more(self, old: Value | None, new: Value | None) -> bool:
        """Whether this change can help only by reusing more of the KV cache."""
        return False

    def parse(self, text: str) -> Value | None:
        """Convert the user's text to a value. Return None if it asks for the engine's default."""
        if text.strip().lower() in self.automatic:
            return None
        try:
            value: Value = TypeAdapter(self.value_type).validate_python(self.normalise(text))
        except ValidationError as error:
            raise BadInput(f"{self.id} is {text!r}. {error.errors()[0]['msg']}.") from error
        return value

    def normalise(self, text: str) -> str:
        """Rewrite the user's text in its standard form, before it is validated."""
        return text.strip().lower()

    def spelling_for(self, build: Build) -> Spelling:
        if build.kind not in self.spellings:
            raise Unsupported(f"{build.kind} has no such setting")
        return self.spellings[build.kind]


def matches(value: object, reported: object) -> bool | None:
    """Whether the engine reported this value, or None if it reported nothing."""
    return None if reported is None else value == reported
