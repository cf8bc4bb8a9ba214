"""The result of one fresh load of a setup, and the figures that are derived from it."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from pydantic import Field

from inferenceos.cards.draft_policy import RequestKind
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
# A prompt ends with the template's header for the assistant's answer. The next turn may render
# that header differently, so prefilling it again is not counted as a cache miss.
_ASSISTANT_HEADER_TOKENS = 8


class CacheMatch(StrEnum):
    MATCH = "match"
    MISMATCH = "mismatch"
    UNAVAILABLE = "unavailable"


class CacheCheck(Record):
    """The KV cache's size as we predict it, beside the size that the engine reports."""

    predicted_bytes: int | None = None
    reported_bytes: int | None = None
    verdict: CacheMatch = CacheMatch.UNAVAILABLE


class Transcript(NamedTuple):
    """The token ids of one request's prompt and answer."""

    class_name: str
    prompt: list[int]
    answer: list[int]
    max_tokens: int
    kind: RequestKind = RequestKind.OPEN


class Trial(Record):
    """One load of a setup, with its timings.

    The load is fresh, except in the memory check. With the purpose "estimate", nothing was loaded,
    and the record holds only the engine's estimate of its memory.
    """

    setup: Setup
    purpose: str
    plan: str = ""
    """A digest of the requests that were sent."""
    failure: str | None = None
    spoiled: str | None = None
    loaded: Loaded = Field(default_factory=Loaded)
    cache_check: CacheCheck = Field(default_factory=CacheCheck)
    load_seconds: float | None = None
    seconds: float = 0.0
    """The whole trial's time, with its load. Setups that ran together share it equally."""
    replies: dict[str, tuple[Reply, ...]] = Field(default_factory=dict)
    """The replies of each class, in the order that the requests were sent."""
    batch_seconds: dict[int, float] = Field(default_factory=dict)
    """The seconds for one forward pass, by batch size."""
    peak_memory_bytes: int | None = None
    readings: tuple[Reading, ...] = ()
    """Samples of the machine's clock speed, load and power source, taken during the requests."""
    watts: float | None = None
    stress: Stress | None = None
    estimate: Estimate | None = None
    characters_per_token: float | None = None
    transcripts: tuple[Transcript, ...] = Field((), exclude=True)
    """Transcripts are never stored, because they hold the user's prompts."""

    @property
    def needless_prefill_share(self) -> float | None:
        """The share of the prefilled tokens that an earlier turn had already sent.

        It is None if no request continued a conversation.
        """
        replies = [reply for each in self.replies.values() for reply in each]
        if not any(each.repeated_tokens for each in replies):
            return None
        lost = (
            each.repeated_tokens - _ASSISTANT_HEADER_TOKENS - each.cached_tokens for each in replies
        )
        prefilled = sum(each.prompt_tokens - each.cached_tokens for each in replies)
        return sum(max(0, tokens) for tokens in lost) / prefilled

    @property
    def memory_bytes(self) -> int | None:
        """The peak host memory plus the GPU memory."""
        return self.peak_memory_bytes and self.peak_memory_bytes + self.loaded.device_bytes


class Figures(NamedTuple):
    """The timings and token counts of one class's average request."""

    first_token_seconds: float
    token_seconds: float
    """The decode time for one token."""
    prefill_tokens: float
    """The prompt tokens that were prefilled, which excludes cached ones."""
    decode_tokens: float
    """The tokens that were decoded after the first."""
    depth: float = 0.0
    """The length of the whole prompt, including cached tokens."""

    @property
    def seconds(self) -> float:
        return self.first_token_seconds + self.decode_tokens * self.token_seconds


def figures(replies: Sequence[Reply], lengths_from: Sequence[Reply] = ()) -> Figures:
    """Average the replies' timings.

    `lengths_from` holds another setup's replies to the same requests. Their token counts are then
    used with these speeds, so that a setup gains nothing by giving shorter answers.
    """
    pairs = list(zip(replies, lengths_from or replies, strict=False))
    decode_tokens = fmean(other.tokens - 1 for _, other in pairs)
    decode_seconds = fmean(
        (other.tokens - 1) * (reply.token_seconds or other.token_seconds or 0)
        for reply, other in pairs
    )
    return Figures(
        first_token_seconds=fmean(reply.first_token_seconds for reply, _ in pairs),
        token_seconds=decode_seconds / decode_tokens if decode_tokens > 0 else 0.0,
        prefill_tokens=fmean(other.prompt_tokens - other.cached_tokens for _, other in pairs),
        decode_tokens=max(decode_tokens, 0.0),
        depth=fmean(other.prompt_tokens for _, other in pairs),
    )


def figures_by_class(trial: Trial, lengths_from: Trial | None = None) -> dict[str, Figures]:
    """Return each class's figures, with the token counts of `lengths_from` if it is given."""
    others = (lengths_from or trial).replies
    return {name: figures(replies, others[name]) for name, replies in trial.replies.items()}


def mean_seconds(
    by_class: Mapping[str, Figures], weights: Mapping[str, float], goal: Goal
) -> float:
    first_token_only = goal == "latency"
    times = {
        n: each.first_token_seconds if first_token_only else each.seconds
        for n, each in by_class.items()
    }
    return weighted_mean(times, weights)


def cost(
    trial: Trial, by_class: Mapping[str, Figures], weights: Mapping[str, float], goal: Goal
) -> float:
    """Return the quantity that the goal minimises: bytes, joules or seconds."""
    factor = {"memory": trial.memory_bytes, "energy": trial.watts}.get(goal, 1)
    if not factor:
        raise EngineFailure(f"The {goal} that the engine used could not be read.")
    return factor if goal == "memory" else factor * mean_seconds(by_class, weights, goal)


def check_cache(model: Model, loaded: Loaded) -> CacheCheck:
    """Compare our predicted KV cache size with the engine's, at the settings that it reports."""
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
        predicted_bytes=predicted,
        reported_bytes=reported,
        verdict=CacheMatch.MATCH if close else CacheMatch.MISMATCH,
    )
