"""What the rest of the program knows about an engine."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import psutil
from pydantic import Field

from inferenceos.models import Model
from inferenceos.options import Timeouts
from inferenceos.record import Record
from inferenceos.setup import Setup

Message = dict[str, Any]


class Chat(Record):
    """One OpenAI-style chat request."""

    messages: tuple[Message, ...]
    max_tokens: int
    options: dict[str, Any] = {"temperature": 0}  # noqa: RUF012 - pydantic copies it


Prompt = Chat | str | list[int]


class Reply(Record):
    # Never stored: an answer can quote the user's prompt.
    text: str = Field("", exclude=True)
    tool_calls: str = Field("", exclude=True)
    prompt_tokens: int
    """The whole prompt, cached or not."""
    cached_tokens: int = 0
    tokens: int
    first_token_seconds: float
    seconds: float
    drafted: int = 0
    accepted: int = 0
    load_seconds: float = 0.0
    """Spent loading the model for this request."""

    @property
    def token_seconds(self) -> float | None:
        """The time for each token after the first."""
        if self.tokens < 2:
            return None
        return (self.seconds - self.first_token_seconds) / (self.tokens - 1)


class Timing(NamedTuple):
    """Of an answer that passed through the gateway."""

    depth: int
    tokens: int
    seconds: float


class Device(Record):
    id: str
    name: str
    free_bytes: int


class Estimate(NamedTuple):
    """The engine's own reckoning for each device, before it loads any weights."""

    free_bytes: tuple[int, ...]
    needed_bytes: tuple[int, ...]


class Buffer(Record):
    place: str
    """The engine's name for the memory, such as CUDA0, CUDA_Host or CPU_Mapped."""
    use: Literal["weights", "cache", "compute"]
    size_bytes: int
    draft: bool = False

    @property
    def on_host(self) -> bool:
        return self.place.startswith(("CPU", "AMX", "BLAS")) or self.place.endswith("_Host")


class Loaded(Record):
    """What the engine says it did. None means that it did not say."""

    context: int | None = None
    slots: int | None = None
    unified_cache: bool | None = None
    threads: int | None = None
    prompt_threads: int | None = None
    batch: int | None = None
    micro_batch: int | None = None
    flash_attention: bool | None = None
    cache_types: tuple[str, str] | None = None
    full_window: bool = False
    mapped: bool | None = None
    host_cache_mib: int | None = None
    checkpoints: int | None = None
    speculating: bool | None = None
    drafters: tuple[str, ...] | None = None
    has_draft_model: bool = False
    devices: tuple[Device, ...] = ()
    """Those in use, with what was free on each before the load."""
    buffers: tuple[Buffer, ...] = ()
    graph_splits: int | None = None
    """How often a pass moves between backends."""
    blas: bool = False
    complaints: tuple[str, ...] = ()
    """The engine's own words about settings that it dropped."""
    config_files: tuple[str, ...] = ()

    def size_of(self, use: str, on_host: bool | None = None) -> int:
        """The main model's buffers of one use."""
        ours = [b for b in self.buffers if b.use == use and not b.draft]
        return sum(b.size_bytes for b in ours if on_host in (None, b.on_host))

    @property
    def device_bytes(self) -> int:
        return sum(buffer.size_bytes for buffer in self.buffers if not buffer.on_host)

    @property
    def repacked(self) -> bool:
        return any("REPACK" in buffer.place for buffer in self.buffers)

    def complained(self, words: str) -> bool:
        return any(words in complaint for complaint in self.complaints)


@dataclass(frozen=True)
class Launch:
    """A setup in one engine's own words."""

    model: Model
    context: int
    options: Mapping[str, str | None] = field(default_factory=dict)
    environment: Mapping[str, str | None] = field(default_factory=dict)
    """None removes an inherited variable."""
    flags: Sequence[str] = ()
    scratch: Path | None = None
    """A private folder for the prompt cache during a pause."""
    alias: str | None = None
    """What to call the configured model, in an engine that keeps such things by name."""


class Endpoint(Protocol):
    """A model that answers. Each call raises EngineFailure if the engine dies or takes too long."""

    url: str
    loaded: Loaded

    def chat(self, request: Chat, limit_seconds: float | None = None) -> Reply: ...


class Server(Endpoint, Protocol):
    """A model in an engine that we started."""

    process: psutil.Process
    load_seconds: float

    @property
    def headers(self) -> Mapping[str, str]:
        """Those that a client needs, which only the gateway is told."""

    def admit(self, method: str, path: str, fields: Mapping[str, Any] | None) -> bytes | None:
        """A client's body as the engine is to get it, if it must change; or raises Refused."""

    def cuts_prompts(self, path: str) -> bool:
        """Whether this route would fail to refuse an overlong prompt, even after `admit`."""

    def fits(self, path: str, prompt: Prompt) -> bool:
        """Whether a prompt for such a route fits in the context. It may ask the engine."""

    def timing(self, tail: bytes, seconds: float) -> Timing | None:
        """From the last bytes of an answer, which took that long after its first."""

    def is_healthy(self) -> bool: ...

    def save_prompts(self) -> None:
        """Into the launch's scratch folder, as far as the engine can. It never fails."""

    def restore_prompts(self) -> None:
        """Takes up what an earlier engine saved, and deletes it."""

    def prompt_tokens(self, request: Chat) -> list[int]: ...

    def tokenize(self, text: str) -> list[int]: ...

    def detokenize(self, tokens: Sequence[int]) -> str: ...

    def generate(self, tokens: Sequence[int], count: int) -> list[int]:
        """The greedy continuation, by the same path as any request, speculation included."""

    def next_token(self, tokens: Sequence[int]) -> tuple[dict[int, float], bool]:
        """The likeliest next tokens with their probabilities, and whether the text ends here."""

    def read_seconds(self, tokens: Sequence[int]) -> float:
        """The engine's time to read whatever follows the prefix that it has cached."""

    def check_alive(self) -> None: ...

    def stop(self) -> bool:
        """Whether the engine left by itself when asked."""


class Capabilities(NamedTuple):
    """What an engine can do. Code outside the adapters asks this, never which engine it is."""

    takes_flags: bool
    """Whether it is set up by a command line, and so takes the user's flags from after `--`."""
    serves_modelfiles: bool
    """Whether it serves a model from Ollama's store whole, with its template and parameters."""
    can_share_context: bool
    """Whether its slots can share one KV cache."""
    can_be_compiled: bool
    """Whether `engine build` makes an engine of this kind."""
    backend_id: str
    """Its name in catalogs of reviewed profiles. The next two fields are for catalogs too."""
    adapter_version: str
    max_profile_slots: int


class ParsedFlags(NamedTuple):
    """The user's flags, as one engine reads them."""

    options: tuple[tuple[str, ...], ...] = ()
    """Each flag with its values, apart from those that name the model or the context."""
    model: str | None = None
    context: int | None = None
    """The size of the whole KV cache, in tokens. 0 stands for the model's limit."""
    shares_context: bool = False
    """Whether the slots share that context. Otherwise it is divided among them."""
    limits_slots: bool = False
    """Whether another flag limits each request's context, so that only a load can show it."""


class Build(Protocol):
    """One installed copy of an engine."""

    kind: str
    """The key under which cards give their spelling for this engine."""
    capabilities: Capabilities
    name: str
    program: str
    cpu_features: tuple[str, ...] | None

    @property
    def digest(self) -> str: ...

    def objection_to(self, model: Model) -> str | None:
        """Why it could not serve this model as its owner knows it, if that is plain already."""

    def arguments(self, launch: Launch) -> list[str]:
        """For a command line that someone else runs; raises Unsupported if there is none."""

    def flag(self, *spellings: str) -> str:
        """The first spelling that this build accepts; raises Unsupported if there is none."""

    def has_flag(self, flag: str) -> bool: ...

    def flag_accepts(self, flag: str, value: str) -> bool:
        """Whether the value is among the choices that the flag lists."""

    def flag_takes_list(self, flag: str) -> bool:
        """Whether several values can be given to the flag at once, with commas between them."""

    def split_flags(self, arguments: Sequence[str]) -> list[tuple[str, ...]]:
        """Group each flag with its values."""

    def parse_flags(self, arguments: Sequence[str]) -> ParsedFlags:
        """Read the user's flags. Raises BadInput for one that is unknown, incomplete or refused."""

    def unknown_flag(self, arguments: Sequence[str]) -> str | None:
        """The first of the flags that this build does not have."""

    def override_flags(self, saved: Sequence[str], given: Sequence[str]) -> tuple[str, ...]:
        """Join two sets of flags. A given one replaces any saved one that means the same."""

    def without_server_flags(self, arguments: Sequence[str]) -> list[str]:
        """A running server's flags, without those for its address, its keys and its log."""

    @property
    def users_variables(self) -> Mapping[str, str]:
        """The environment variables with which the user has configured this engine."""

    def ignored_variables(self) -> list[str]:
        """The user's variables that would change the engine's settings, and that we remove."""

    def context_for(self, model: Model) -> int | None:
        """The context that the engine gives a model from its own store. None for other engines."""

    def reads_variable(self, name: str) -> bool: ...

    def devices(self, launch: Launch | None = None) -> list[Device]:
        """As they are now; those that the launch would see, if one is given."""

    def estimate(self, launch: Launch) -> Estimate | None: ...

    def time_operations(
        self, launch: Launch, timeouts: Timeouts, request: Chat
    ) -> dict[str, float]:
        """GPU seconds by operation, the most first; raises Unsupported if it cannot say."""

    def serve(self, launch: Launch, timeouts: Timeouts) -> AbstractContextManager[Server]:
        """On a free loopback port, with a new key."""


def build_for(setup: Setup, builds: Sequence[Build]) -> Build:
    return next(build for build in builds if build.program == setup.engine)
