"""What one fresh load of a setup gave, and the figures that follow from it."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from pydantic import Field

from inferenceos.engines import Estimate, Loaded, Reply
from inferenceos.errors import EngineFailure
from inferenceos.machine.readings import Reading
from inferenceos.measure.statistics import weighted_mean
from inferenceos.measure.stress import Stress
from inferenceos.models import Model
from inferenceos.models.memory import CacheShape, cache_bytes
from inferenceos.options import Goal
from inferenceos.record import Record
from inferenceos.setup import Setup
from inferenceos.units import MIB

_CACHE_TOLERANCE = 0.05
_LOG_ROUNDING_BYTES = 0.02 * MIB


class CacheCheck(Record):
    predicted_bytes: int | None = None
    reported_bytes: int | None = None
    verdict: Literal["match", "mismatch", "unavailable"] = "unavailable"


class Transcript(NamedTuple):
    class_name: str
    prompt: list[int]
    answer: list[int]
    max_tokens: int


class Trial(Record):
    setup: Setup
    purpose: str
    plan: str = ""
    """A digest of what was sent."""
    failure: str | None = None
    spoiled: str | None = None
    loaded: Loaded = Field(default_factory=Loaded)
    cache_check: CacheCheck = Field(default_factory=CacheCheck)
    load_seconds: float | None = None
    seconds: float = 0.0
    replies: dict[str, tuple[Reply, ...]] = Field(default_factory=dict)
    """By class, in the order sent."""
    batch_seconds: dict[int, float] = Field(default_factory=dict)
    """The time for one pass over that many tokens."""
    peak_memory_bytes: int | None = None
    readings: tuple[Reading, ...] = ()
    watts: float | None = None
    stress: Stress | None = None
    estimate: Estimate | None = None
    characters_per_token: float | None = None
    transcripts: tuple[Transcript, ...] = Field((), exclude=True)
    """Never stored: they hold the user's prompts."""

    @property
    def memory_bytes(self) -> int | None:
        """Host and device together."""
        return self.peak_memory_bytes and self.peak_memory_bytes + self.loaded.device_bytes


class Figures(NamedTuple):
    """One class's mean request, at fixed token counts."""

    first_token_seconds: float
    token_seconds: float
    read: float
    written: float
    """Tokens after the first."""
    depth: float = 0.0
    """The whole prompt, with what was cached."""

    @property
    def seconds(self) -> float:
        return self.first_token_seconds + self.written * self.token_seconds


def figures(replies: Sequence[Reply], counts: Sequence[Reply]) -> Figures:
    """The replies' speeds at the token counts of `counts`, so that a shorter answer is no gain."""
    pairs = list(zip(replies, counts, strict=False))
    written = fmean(count.tokens - 1 for _, count in pairs)
    writing = fmean(
        (count.tokens - 1) * (reply.token_seconds or count.token_seconds or 0)
        for reply, count in pairs
    )
    return Figures(
        first_token_seconds=fmean(reply.first_token_seconds for reply, _ in pairs),
        token_seconds=writing / written if written > 0 else 0.0,
        read=fmean(count.prompt_tokens - count.cached_tokens for _, count in pairs),
        written=max(written, 0.0),
        depth=fmean(count.prompt_tokens for _, count in pairs),
    )


def figures_by_class(trial: Trial, counts: Trial) -> dict[str, Figures]:
    return {name: figures(replies, counts.replies[name]) for name, replies in trial.replies.items()}


def mean_seconds(
    by_class: Mapping[str, Figures], weights: Mapping[str, float], goal: Goal
) -> float:
    first = goal == "latency"
    times = {n: each.first_token_seconds if first else each.seconds for n, each in by_class.items()}
    return weighted_mean(times, weights)


def cost(
    trial: Trial, by_class: Mapping[str, Figures], weights: Mapping[str, float], goal: Goal
) -> float:
    """What the goal wants less of: bytes, joules or seconds."""
    factor = {"memory": trial.memory_bytes, "energy": trial.watts}.get(goal, 1)
    if not factor:
        raise EngineFailure(f"The {goal} that the engine used could not be read.")
    return factor if goal == "memory" else factor * mean_seconds(by_class, weights, goal)


def check_cache(model: Model, loaded: Loaded) -> CacheCheck:
    """Our formula against the engine's allocation, at the settings that the engine reports."""
    reported = loaded.size_of("cache")
    if not (reported and loaded.context and loaded.slots and loaded.micro_batch):
        return CacheCheck()
    shape = CacheShape(
        loaded.context,
        *(loaded.cache_types or ("f16", "f16")),
        slots=loaded.slots,
        unified=bool(loaded.unified_cache),
        micro_batch=loaded.micro_batch,
        flash_attention=loaded.flash_attention is not False,
        full_window=loaded.full_window,
    )
    predicted = cache_bytes(model, shape)
    close = abs(predicted - reported) <= _CACHE_TOLERANCE * reported + _LOG_ROUNDING_BYTES
    return CacheCheck(
        predicted_bytes=predicted, reported_bytes=reported, verdict="match" if close else "mismatch"
    )
