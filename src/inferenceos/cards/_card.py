"""What every card declares."""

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
    ENGINE = "the engine program"
    CPU = "the CPU"
    GPU = "the GPU"
    MEMORY = "host memory"
    CACHE = "the attention cache"
    READING = "prompt reading"
    GENERATION = "generation"
    SERVER = "the server's scheduling"
    CONTEXT = "the context size"
    WEIGHTS = "the weights"


class Risk(IntEnum):
    """To the answers' quality. The gate judges every change, whatever it claims."""

    NONE = 0
    ROUNDING = 1
    LOSSY = 2


class ChosenBy(StrEnum):
    RACE = "race"
    SIMULATION = "simulation"
    PLACEMENT = "placement"


@dataclass(frozen=True)
class Offer:
    """A value worth trying, with the factors by which it may improve things if it works."""

    value: Value | None
    why: str
    reading: float = 1.0
    generating: float = 1.0
    memory: float = 1.0
    together: Changes = field(default_factory=dict)


class Counters(NamedTuple):
    """The engine's totals over one set of requests."""

    cached_tokens: int
    accepted_drafts: int


class Card(ABC):
    id: ClassVar[str]
    setting: ClassVar[str]
    acts_on: ClassVar[Acts]
    value_type: ClassVar[Any]
    spellings: ClassVar[Mapping[str, Spelling]]
    """By kind of engine."""
    quality_risk: ClassVar[Risk]
    requires: ClassVar[str] = "nothing"
    """The precondition in words; `applies` tests it."""
    chosen_by: ClassVar[ChosenBy] = ChosenBy.RACE
    treats: ClassVar[tuple[str, ...]] = ()
    """Ids of the findings that it may cure. Where one is found, the card is tried first."""
    combines_with: ClassVar[tuple[str, ...]] = ()
    conflicts_with: ClassVar[Mapping[str, Value]] = {}
    """Values of other cards beside which this one is never tried."""
    recheck_after: ClassVar[tuple[str, ...]] = ()
    reads_less: ClassVar[bool] = False
    """Whether it can take generation past the limit that memory bandwidth sets on the CPU."""
    automatic: ClassVar[tuple[str, ...]] = ("default",)
    """Words that leave the setting to the engine."""

    def applies(self, situation: Situation) -> bool:
        return True

    @abstractmethod
    def offers(self, situation: Situation) -> Iterable[Offer]: ...

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        """None if the engine does not say."""
        return None

    def was_idle(
        self, old: Value | None, new: Value | None, before: Counters, after: Counters
    ) -> bool:
        """Whether the counters prove that going from `old` to `new` did nothing."""
        drafts = self.chosen_by == ChosenBy.SIMULATION and new is not None
        caches = self.caches_more(old, new)
        return (drafts and not after.accepted_drafts) or (
            caches and after.cached_tokens <= before.cached_tokens
        )

    def caches_more(self, old: Value | None, new: Value | None) -> bool:
        """Whether this change can gain only by reusing more of the prompts."""
        return False

    def parse(self, text: str) -> Value | None:
        if text.strip().lower() in self.automatic:
            return None
        try:
            value: Value = TypeAdapter(self.value_type).validate_python(self.normalise(text))
        except ValidationError as error:
            raise BadInput(f"{self.id} is {text!r}. {error.errors()[0]['msg']}.") from error
        return value

    def normalise(self, text: str) -> str:
        return text.strip().lower()

    def spelling_for(self, build: Build) -> Spelling:
        if build.kind not in self.spellings:
            raise Unsupported(f"{build.kind} has no such setting")
        return self.spellings[build.kind]


def matches(value: object, reported: object) -> bool | None:
    return None if reported is None else value == reported
