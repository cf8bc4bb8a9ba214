"""One Ollama program. We run a process of our own, and never touch the user's service."""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from inferenceos.digests import files_digest
from inferenceos.engines.ollama import log
from inferenceos.engines.ollama.users_settings import (
    CARD_VARIABLES,
    DEVICE_VARIABLES,
    users_variables,
)
from inferenceos.engines.process import LOOPBACK, Child, free_port, supervised
from inferenceos.engines.protocol import Chat, Device, Estimate, Launch, Server
from inferenceos.errors import EngineFailure, Unsupported
from inferenceos.machine.owned import owned_path, remove, sweep
from inferenceos.models import Model
from inferenceos.settings import Timeouts

_PARAMETERS = ("num_batch", "num_gpu", "num_thread", "use_mmap")
# What Windows and the drivers need in order to load.
_INHERITED = ("LD_LIBRARY_PATH", "PATH", "SYSTEMROOT")
_HOMES = ("HOME", "USERPROFILE", "LOCALAPPDATA", "TMPDIR", "TEMP", "TMP")
_FIXED = {
    "OLLAMA_MAX_LOADED_MODELS": "1",
    "OLLAMA_KEEP_ALIVE": "-1",
    "OLLAMA_NOPRUNE": "1",
    "OLLAMA_NO_CLOUD": "1",
}
_DISCOVERY_SECONDS = 60


def parameters(launch: Launch) -> dict[str, int | bool]:
    words = {"on": True, "off": False}
    chosen = {k: words[v] if v in words else int(v or 0) for k, v in launch.options.items()}
    return {"num_ctx": launch.context, **chosen}


class OllamaBuild:
    kind = "ollama"
    cpu_features: tuple[str, ...] | None = None  # It picks its kernels when it runs.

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

    def help_for(self, flag: str) -> str:
        return ""

    def values_of(self, flag: str) -> int | None:
        return None

    def reads_variable(self, name: str) -> bool:
        return name in CARD_VARIABLES

    def objection_to(self, model: Model) -> str | None:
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

    def default_context(self) -> int | None:
        """Ollama chooses it by the GPUs' memory. Older versions do not, and log nothing."""
        found = re.search(r"default_num_ctx=(\d+)", self._startup_log(None))
        return int(found[1]) if found else None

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
            from inferenceos.engines.ollama.server import OllamaServer
            from inferenceos.engines.ollama.shelf import Shelf

            with contextlib.closing(
                OllamaServer(child, f"http://{address}", launch, timeouts)
            ) as it:
                try:
                    it.load(Shelf(models, launch.model))
                except OSError as error:
                    raise EngineFailure(f"Ollama's copy of the model failed: {error}.") from error
                yield it

    @contextlib.contextmanager
    def _running(self, launch: Launch | None) -> Iterator[tuple[Child, str, Path]]:
        sweep(self._cache / "ollama")
        (home := owned_path(self._cache / "ollama", ".scratch")).mkdir(mode=0o700)
        address = f"{LOOPBACK}:{free_port()}"
        variables = {
            **{name: os.environ.get(name) for name in _INHERITED},
            **{name: self.users_variables.get(name) for name in DEVICE_VARIABLES},
            **dict.fromkeys(_HOMES, str(home)),
            **_FIXED,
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
