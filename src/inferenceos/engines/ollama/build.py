"""One Ollama program. We run a process of our own, and never touch the user's service."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from inferenceos.digests import files_digest
from inferenceos.engines.ollama import log
from inferenceos.engines.process import LOOPBACK, Child, free_port, supervised
from inferenceos.engines.protocol import Chat, Device, Estimate, Launch, Server
from inferenceos.errors import EngineFailure, Unsupported
from inferenceos.machine.owned import owned_path, remove, sweep
from inferenceos.models import Model
from inferenceos.settings import Timeouts

_PARAMETERS = ("num_batch", "num_gpu", "num_thread", "use_mmap")
_VARIABLES = ("OLLAMA_FLASH_ATTENTION", "OLLAMA_KV_CACHE_TYPE")
# Which GPUs the user allows, and what Windows and the drivers need in order to load.
_INHERITED = (
    "CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GGML_VK_VISIBLE_DEVICES "
    "HSA_OVERRIDE_GFX_VERSION LD_LIBRARY_PATH PATH SYSTEMROOT"
).split()
_HOMES = ("HOME", "USERPROFILE", "LOCALAPPDATA", "TMPDIR", "TEMP", "TMP")
_FIXED = {
    "OLLAMA_NUM_PARALLEL": "1",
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
        return name in _VARIABLES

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

    def devices(self, launch: Launch | None = None) -> list[Device]:
        with self._running(launch) as (child, _, _):
            while (
                "inference compute" not in child.output and child.age_seconds < _DISCOVERY_SECONDS
            ):
                if child.wait(0.02) is not None:
                    break
            child.wait_for("default context")
            return log.devices(child.output)

    @contextlib.contextmanager
    def serve(self, launch: Launch, timeouts: Timeouts) -> Iterator[Server]:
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
