"""The requests that are sent to an engine, and what it reports about them and about its load."""

import re
from typing import Any, Literal, NamedTuple

from pydantic import Field

from inferenceos.record import Record

Message = dict[str, Any]


class Chat(Record):
    """One OpenAI-style chat request."""

    messages: tuple[Message, ...]
    max_tokens: int
    options: dict[str, Any] = {"temperature": 0}  # noqa: RUF012 - pydantic copies it


Prompt = Chat | str | list[int]
"""A chat request, plain text, or token ids."""
MAX_TEMPLATE_TOKENS = 1024
"""The most that a chat template is assumed to add. Some add a long system prompt."""


class Reply(Record):
    """The answer to one chat request, with its token counts and timings."""

    # These two fields are never stored, because an answer can quote the user's prompt.
    text: str = Field("", exclude=True)
    tool_calls: str = Field("", exclude=True)
    prompt_tokens: int
    """The length of the whole prompt, including the cached tokens."""
    cached_tokens: int = 0
    repeated_tokens: int = 0
    """In a trial, the length of the conversation's last prompt, all of which could be cached."""
    tokens: int
    """The number of tokens generated."""
    first_token_seconds: float
    seconds: float
    drafted: int = 0
    """The number of draft tokens that speculative decoding proposed."""
    accepted: int = 0
    """The number of those draft tokens that the model accepted."""
    load_seconds: float = 0.0
    """The time that the engine spent loading the model for this request."""

    @property
    def token_seconds(self) -> float | None:
        """The mean decode time per token, or None if fewer than two tokens were generated."""
        if self.tokens < 2:
            return None
        return (self.seconds - self.first_token_seconds) / (self.tokens - 1)


class Timing(NamedTuple):
    """The token counts and timings of one answer that passed through the gateway."""

    depth: int
    """The length of the prompt, in tokens."""
    tokens: int
    """The number of tokens that were decoded in `seconds`."""
    seconds: float
    """This is 0 if the decode time is not known."""
    drafted: int = 0
    accepted: int = 0
    cached: int | None = None
    """How many of the prompt's tokens were not prefilled again, if the engine says."""
    prefill_seconds: float | None = None


class Device(Record):
    """A GPU or other accelerator, as the engine lists it."""

    id: str
    name: str
    free_bytes: int


class Estimate(NamedTuple):
    """The engine's own memory estimate for a launch, with one entry for each device."""

    free_bytes: tuple[int, ...]
    needed_bytes: tuple[int, ...]


class Buffer(Record):
    """A block of memory that the engine allocated while loading the model."""

    place: str
    """The engine's name for the memory, such as CUDA0, CUDA_Host or CPU_Mapped."""
    use: Literal["weights", "cache", "compute"]
    size_bytes: int
    draft: bool = False
    """Whether it belongs to a draft model or to multi-token prediction heads."""

    @property
    def on_host(self) -> bool:
        return self.place.startswith(("CPU", "AMX", "BLAS")) or self.place.endswith("_Host")


class Loaded(Record):
    """The settings and buffers that the engine reported after loading the model.

    A field is None if the engine did not report it.
    """

    context: int | None = None
    slots: int | None = None
    unified_cache: bool | None = None
    """Whether all slots share one KV cache."""
    threads: int | None = None
    prompt_threads: int | None = None
    batch: int | None = None
    micro_batch: int | None = None
    flash_attention: bool | None = None
    cache_types: tuple[str, str] | None = None
    """The KV cache's data types, for keys and for values."""
    full_window: bool = False
    """Whether sliding-window layers have a full-size KV cache."""
    mapped: bool | None = None
    """Whether the weights are memory-mapped from their file."""
    host_cache_mib: int | None = None
    checkpoints: int | None = None
    speculating: bool | None = None
    drafters: tuple[str, ...] | None = None
    """The speculative decoding methods in use, by the engine's names for them."""
    has_draft_model: bool = False
    devices: tuple[Device, ...] = ()
    """The devices in use, each with the memory that was free before the load."""
    buffers: tuple[Buffer, ...] = ()
    graph_splits: int | None = None
    """The number of pieces into which a forward pass is split between backends."""
    blas: bool = False
    complaints: tuple[str, ...] = ()
    """The engine's log messages about settings that it could not apply."""
    config_files: tuple[str, ...] = ()

    def size_of(self, use: str, on_host: bool | None = None) -> int:
        """Return the total bytes of the main model's buffers that have this `use`.

        `on_host` counts only host memory if True, only device memory if False, and both if None.
        """
        matching = [b for b in self.buffers if b.use == use and not b.draft]
        return sum(b.size_bytes for b in matching if on_host in (None, b.on_host))

    @property
    def device_bytes(self) -> int:
        return sum(buffer.size_bytes for buffer in self.buffers if not buffer.on_host)

    @property
    def repacked(self) -> bool:
        return any("REPACK" in buffer.place for buffer in self.buffers)

    def has_complaint(self, words: str) -> bool:
        return any(words in complaint for complaint in self.complaints)


def without_billing_stamp(system_text: str) -> str:
    """Overwrite, as llama.cpp does, the stamp that Claude Code changes in every request."""
    if not system_text.startswith("x-anthropic-billing-header:"):
        return system_text
    return re.sub(r"(?<=cch=)\w{5}(?=;)", "fffff", system_text, count=1)
