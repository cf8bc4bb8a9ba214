"""The interface between the engine adapters and the rest of the program.

A `Build` is an installed engine. Given a `Launch`, it starts a `Server`, which answers requests and
reports in `Loaded` which settings it really applied.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import psutil

from inferenceos.engines.records import Chat, Device, Estimate, Loaded, Prompt, Reply, Timing
from inferenceos.models import Model
from inferenceos.options import Timeouts
from inferenceos.setup import Setup


@dataclass(frozen=True)
class Launch:
    """What is needed to start an engine: a setup, translated into its flags and variables."""

    model: Model
    context: int
    options: Mapping[str, str | None] = field(default_factory=dict)
    """The flags that the cards wrote, with their values. A bare flag has the value None."""
    environment: Mapping[str, str | None] = field(default_factory=dict)
    """The environment variables to set. A value of None removes an inherited variable."""
    flags: Sequence[str] = ()
    """The user's own flags, which are passed on unchanged."""
    scratch: Path | None = None
    """A private folder through which `SlotFiles` saves and restores the slots."""
    alias: str | None = None
    """The name for the configured model, in an engine such as Ollama that stores models by name."""


class Endpoint(Protocol):
    """A loaded model that answers chat requests, in our engine or in someone else's.

    Each call raises EngineFailure if the engine dies or takes too long.
    """

    url: str
    loaded: Loaded

    def chat(self, request: Chat, limit_seconds: float | None = None) -> Reply: ...


class SlotFiles(Protocol):
    """Saves a slot's tokens and KV cache to files in `folder`, and loads them again.

    A state called `name` is the file of that name, and any others whose names begin with it.
    """

    folder: Path
    saves_whole_state: bool
    """Whether a restored slot can be rewound as far as before it was saved.

    If not, a model with recurrent or sliding-window layers can only continue from its last token.
    """

    def last_used_slot(self) -> int: ...

    def vacate_slot(self) -> int:
        """Empty a slot and return it. The engine moves what it held to its host cache."""

    def save(self, slot: int, name: str) -> int:
        """Return the number of tokens saved."""

    def restore(self, slot: int, name: str) -> None: ...

    def erase(self, slot: int) -> None: ...

    def saved_tokens(self, name: str) -> list[int]: ...

    def prefill(self, slot: int, tokens: Sequence[int]) -> None:
        """Make the slot hold these tokens, reusing what it can."""

    def replay(self, path: str, fields: Mapping[str, Any]) -> None:
        """Send a client's request again for one token, to bring its prompt back into a slot."""

    def tokens_prefilled(self) -> int | None:
        """Return the engine's running total, if its answers do not all say what they reused."""


class Server(Endpoint, Protocol):
    """A loaded model in an engine process that we started."""

    process: psutil.Process
    load_seconds: float
    slot_files: SlotFiles | None
    """This is None if the engine cannot save its slots, or was given no `Launch.scratch`."""

    @property
    def headers(self) -> Mapping[str, str]:
        """The HTTP headers that authenticate a request to the engine. Clients never see them."""

    def admit(self, method: str, path: str, fields: Mapping[str, Any] | None) -> bytes | None:
        """Check a client's request before the gateway forwards it. `fields` is its JSON body.

        Return a rewritten body, or None to forward it unchanged. Raise Refused to reject it.
        """

    def needs_length_check(self, path: str) -> bool:
        """Whether the gateway must check the prompt's length on this route, with `fits`.

        It must where the engine would truncate or mishandle an overlong prompt, even after `admit`.
        """

    def fits(self, path: str, prompt: Prompt) -> bool:
        """Whether the prompt fits in the context. Finding out may send requests to the engine."""

    def timing(self, ends: bytes, seconds: float) -> Timing | None:
        """Read the timing from `ends`, the first and last bytes of a response, or return None.

        `seconds` is the time from the response's first bytes to its last.
        """

    def is_healthy(self) -> bool: ...

    def prompt_tokens(self, request: Chat) -> list[int]:
        """Apply the chat template to the request, and return the prompt's token ids."""

    def tokenize(self, text: str) -> list[int]: ...

    def detokenize(self, tokens: Sequence[int]) -> str: ...

    def generate(self, tokens: Sequence[int], count: int) -> list[int]:
        """Return up to `count` tokens of greedy continuation.

        They are decoded in the same way as for any request, including speculative decoding.
        """

    def next_token(self, tokens: Sequence[int]) -> tuple[dict[int, float], bool]:
        """Return the top next tokens with their probabilities, and whether the text ends here."""

    def prefill_seconds(self, tokens: Sequence[int]) -> float:
        """Return the engine's prefill time for those of the tokens that it has not cached."""

    def check_alive(self) -> None:
        """Raise EngineFailure, with the cause, if the engine's process has exited."""

    def stop(self) -> bool:
        """Ask the engine to exit, and return whether it did so cleanly."""


class Capabilities(NamedTuple):
    """What an engine can do. Code outside the adapters checks these, never the engine's kind."""

    takes_flags: bool
    """Whether it is configured by command-line flags, and so accepts the user's flags after
    `--`.
    """
    serves_modelfiles: bool
    """Whether it serves an Ollama model with its Modelfile's template and parameters."""
    can_share_context: bool
    """Whether its slots can share one KV cache."""
    is_mainline: bool
    """Whether it is llama.cpp itself, which plain `engine build` compiles, and not a fork."""
    backend_id: str
    """The engine's name in catalogs of reviewed profiles."""
    adapter_version: str
    """This adapter's version in those catalogs."""
    max_profile_slots: int
    """The most slots that a profile from those catalogs may ask for."""
    takes_token_ids: bool = True
    """Whether it takes a prompt as token ids. Otherwise it tokenizes the text again."""
    key_variable: str | None = None
    """The environment variable from which the server reads its API key, if there is one."""
    reads_presets: bool = False
    """Whether it reads the preset files of llama.cpp's router."""
    flash_attention_can_lose: bool = True
    """Whether some CPUs are known to run it faster without flash attention."""
    has_q8_attention: bool = False
    """Whether its CPU kernels multiply a q8_0 KV cache as it is, which speeds up prefill."""
    draft_fields: tuple[str, str] | None = None
    """The request fields for the most tokens to draft and for their minimum probability.

    An engine that has them applies one length limit to all of its speculation methods, and runs
    its draft model only when the other methods have no draft.
    """


class ParsedFlags(NamedTuple):
    """The user's flags, as parsed by one engine's adapter."""

    options: tuple[tuple[str, ...], ...] = ()
    """Each flag with its values, apart from those that name the model or the context."""
    model: str | None = None
    context: int | None = None
    """The size of the whole KV cache, in tokens. 0 stands for the model's limit."""
    shares_context: bool = False
    """Whether the slots share that context. Otherwise it is divided among them."""
    caps_slot_context: bool = False
    """Whether another flag caps each slot's context, so that its size is known only after a
    load.
    """


class Build(Protocol):
    """One installed copy of an engine."""

    kind: str
    """The type of engine, such as "llamacpp". It is the key into each card's `spellings`."""
    capabilities: Capabilities
    name: str
    program: str
    """The path of the executable."""
    cpu_features: tuple[str, ...] | None
    """The CPU instruction sets that the build uses, or None if they are not known."""

    @property
    def digest(self) -> str:
        """A hash of the program and its libraries, which identifies the build."""

    def why_cannot_serve(self, model: Model) -> str | None:
        """Return why this build cannot serve the model as the user has configured it, or None.

        This does not load the model, so a load may still fail.
        """

    def arguments(self, launch: Launch) -> list[str]:
        """Return the launch as command-line arguments, for the user to run the engine with.

        Raise Unsupported if the engine is not configured by a command line.
        """

    def flag(self, *spellings: str) -> str:
        """Return the first of a flag's names that this build accepts, or raise Unsupported."""

    def has_flag(self, flag: str) -> bool: ...

    def flag_accepts(self, flag: str, value: str) -> bool:
        """Whether the engine's help lists this value as a choice for the flag."""

    def flag_takes_list(self, flag: str) -> bool:
        """Whether the flag accepts a comma-separated list of values."""

    def split_flags(self, arguments: Sequence[str]) -> list[tuple[str, ...]]:
        """Group each flag with its values."""

    def parse_flags(self, arguments: Sequence[str]) -> ParsedFlags:
        """Parse the user's flags. Raise BadInput if one is unknown, incomplete or not allowed."""

    def unknown_flag(self, arguments: Sequence[str]) -> str | None:
        """Return the first of these flags that the build does not have, or None."""

    def override_flags(self, saved: Sequence[str], given: Sequence[str]) -> tuple[str, ...]:
        """Merge two lists of flags. A flag in `given` replaces the same option in `saved`."""

    def without_server_flags(self, arguments: Sequence[str]) -> list[str]:
        """Remove the address, key and logging flags from a running server's command line."""

    @property
    def users_variables(self) -> Mapping[str, str]:
        """The environment variables with which the user has configured this engine."""

    def ignored_variables(self) -> list[str]:
        """List the user's variables that we unset because they would change engine settings."""

    def context_for(self, model: Model) -> int | None:
        """Return the context size that the engine itself gives a model from its own store.

        Return None if the engine has no model store, or if the size cannot be found out.
        """

    def reads_variable(self, name: str) -> bool:
        """Whether this build reads the environment variable."""

    def devices(self, launch: Launch | None = None) -> list[Device]:
        """List the devices with their current free memory. A launch can change which are seen."""

    def estimate(self, launch: Launch) -> Estimate | None:
        """Ask the engine how much device memory a launch needs. Return None if it cannot say."""

    def time_operations(
        self, launch: Launch, timeouts: Timeouts, request: Chat
    ) -> dict[str, float]:
        """Run the request, and return the GPU seconds for each type of operation, largest first.

        Raise Unsupported if the engine cannot time its operations.
        """

    def serve(self, launch: Launch, timeouts: Timeouts) -> AbstractContextManager[Server]:
        """Start the engine on a free loopback port and load the model, for a `with` block.

        An engine that supports API keys gets a new one.
        """


def token_count(server: Server, prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        return len(server.prompt_tokens(prompt))
    return len(server.tokenize(prompt) if isinstance(prompt, str) else prompt)


def build_for(setup: Setup, builds: Sequence[Build]) -> Build:
    return next(build for build in builds if build.program == setup.engine)
