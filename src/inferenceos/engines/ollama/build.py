"""One Ollama build. We start our own Ollama process, and never touch the user's service."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from inferenceos.digests import files_digest
from inferenceos.engines.ollama import log
from inferenceos.engines.ollama.users_settings import (
    CARD_VARIABLES,
    DEVICE_VARIABLES,
    configured_context,
    users_variables,
)
from inferenceos.engines.process import LOOPBACK, Child, free_port, supervised
from inferenceos.engines.protocol import Capabilities, Launch, ParsedFlags, Server
from inferenceos.engines.records import Chat, Device, Estimate
from inferenceos.errors import BadInput, EngineFailure, Unsupported
from inferenceos.machine.owned import owned_path, remove, sweep
from inferenceos.models import Model
from inferenceos.options import Timeouts

_PARAMETERS = ("num_batch", "num_gpu", "num_thread", "use_mmap")
# Windows and the GPU drivers need these variables to load their libraries.
_INHERITED = ("LD_LIBRARY_PATH", "PATH", "SYSTEMROOT")
_HOME_VARIABLES = ("HOME", "USERPROFILE", "LOCALAPPDATA", "TMPDIR", "TEMP", "TMP")
_FIXED_VARIABLES = {
    "OLLAMA_MAX_LOADED_MODELS": "1",
    "OLLAMA_KEEP_ALIVE": "-1",
    "OLLAMA_NOPRUNE": "1",
    "OLLAMA_NO_CLOUD": "1",
}
_DISCOVERY_SECONDS = 60


class OllamaBuild:
    kind = "ollama"
    capabilities = Capabilities(
        takes_flags=False,
        serves_modelfiles=True,
        can_share_context=False,
        is_mainline=False,
        backend_id="ollama-managed",
        adapter_version="ollama-adapter-v1",
        max_profile_slots=1,
        takes_token_ids=False,
    )
    cpu_features: tuple[str, ...] | None = None  # Ollama picks its CPU kernels at run time.

    def __init__(self, name: str, program: Path, cache: Path) -> None:
        self.name, self.program, self._cache = name, str(program), cache

    @property
    def digest(self) -> str:
        program = Path(self.program).resolve()
        folders = (program.parent / "lib/ollama", program.parent.parent / "lib/ollama")
        kernels = {path.resolve() for folder in folders for path in folder.rglob("*ggml*")}
        return files_digest([program, *sorted(kernels)], self._cache)

    def flag(self, *spellings: str) -> str:
        if spellings[0] not in _PARAMETERS:
            raise Unsupported(f"Ollama has no {spellings[0]}")
        return spellings[0]

    def has_flag(self, flag: str) -> bool:
        return flag in _PARAMETERS

    def flag_accepts(self, flag: str, value: str) -> bool:
        return False

    def flag_takes_list(self, flag: str) -> bool:
        return False

    def split_flags(self, arguments: Sequence[str]) -> list[tuple[str, ...]]:
        return list(self.parse_flags(arguments).options)

    def parse_flags(self, arguments: Sequence[str]) -> ParsedFlags:
        if arguments:
            flag = arguments[0].partition("=")[0]
            raise BadInput(
                f"The engine {self.name} has no flag {flag}. Only llama-server takes flags."
            )
        return ParsedFlags()

    def unknown_flag(self, arguments: Sequence[str]) -> str | None:
        return next(iter(arguments), None)

    def override_flags(self, saved: Sequence[str], given: Sequence[str]) -> tuple[str, ...]:
        return tuple(given)

    def without_server_flags(self, arguments: Sequence[str]) -> list[str]:
        return []

    def ignored_variables(self) -> list[str]:
        return []

    def reads_variable(self, name: str) -> bool:
        return name in CARD_VARIABLES

    def why_cannot_serve(self, model: Model) -> str | None:
        return "it cannot load a split model" if len(model.files) > 1 else None

    def arguments(self, launch: Launch) -> list[str]:
        raise Unsupported("Ollama takes its settings from a Modelfile, not from a command line")

    def estimate(self, launch: Launch) -> Estimate | None:
        return None

    def time_operations(
        self, launch: Launch, timeouts: Timeouts, request: Chat
    ) -> dict[str, float]:
        raise Unsupported("Ollama does not time them")

    @cached_property
    def users_variables(self) -> dict[str, str]:
        return users_variables()

    def devices(self, launch: Launch | None = None) -> list[Device]:
        return log.devices(self._startup_log(launch))

    def context_for(self, model: Model) -> int | None:
        """Use the Modelfile, else OLLAMA_CONTEXT_LENGTH, else Ollama's default for these GPUs."""
        if tokens := configured_context(model):
            return tokens
        # Ollama's models can be present even though the program is not installed.
        with contextlib.suppress(EngineFailure):
            if found := re.search(r"default_num_ctx=(\d+)", self._startup_log(None)):
                return int(found[1])
        return None

    def _startup_log(self, launch: Launch | None) -> str:
        with self._running(launch) as (child, _, _):
            while (
                "inference compute" not in child.output and child.age_seconds < _DISCOVERY_SECONDS
            ):
                if child.wait(0.02) is not None:
                    break
            child.wait_for("default context")
            return child.output

    @contextlib.contextmanager
    def serve(self, launch: Launch, timeouts: Timeouts) -> Iterator[Server]:
        if launch.flags:
            raise EngineFailure(f"Ollama has no flag {launch.flags[0]}.")
        with self._running(launch) as (child, address, models):
            # The HTTP library is slow to import, so Ollama starts up meanwhile.
            from inferenceos.engines.ollama.model_store import OllamaModelStore
            from inferenceos.engines.ollama.server import OllamaServer

            with contextlib.closing(
                OllamaServer(child, f"http://{address}", launch, timeouts)
            ) as server:
                try:
                    server.load(OllamaModelStore(models, launch.model))
                except OSError as error:
                    raise EngineFailure(f"Ollama's copy of the model failed: {error}.") from error
                yield server

    @contextlib.contextmanager
    def _running(self, launch: Launch | None) -> Iterator[tuple[Child, str, Path]]:
        sweep(self._cache / "ollama")
        (home := owned_path(self._cache / "ollama", ".scratch")).mkdir(mode=0o700)
        address = f"{LOOPBACK}:{free_port()}"
        variables = {
            **{name: os.environ.get(name) for name in _INHERITED},
            **{name: self.users_variables.get(name) for name in DEVICE_VARIABLES},
            **dict.fromkeys(_HOME_VARIABLES, str(home)),
            **_FIXED_VARIABLES,
            "OLLAMA_HOST": address,
            "OLLAMA_MODELS": str(home / "models"),
            **(launch.environment if launch else {}),
        }
        environment = {name: value for name, value in variables.items() if value is not None}
        try:
            with supervised([self.program, "serve"], environment) as child:
                yield child, address, home / "models"
        finally:
            remove(home)
