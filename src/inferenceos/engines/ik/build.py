"""One build of ik_llama.cpp's server. It takes most of llama-server's flags."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from inferenceos.engines.ik import flags, log
from inferenceos.engines.llamacpp.build import LlamaBuild, Probed, holds_string, launch_environment
from inferenceos.engines.process import LOOPBACK, Child, supervised
from inferenceos.engines.protocol import Capabilities, Launch
from inferenceos.errors import BadInput, EngineFailure

if TYPE_CHECKING:
    from inferenceos.engines.ik.server import IkServer

REPACK = "--run-time-repack"
# Without this flag, the engine writes llama.log into the current folder.
_NO_LOG_FILE = "--log-disable"


def is_ik(program: Path) -> bool:
    """Tell it from llama.cpp, whose program has the same name, by a flag that only it has."""
    with contextlib.suppress(OSError, ValueError):
        return holds_string(program, REPACK)
    return False


class IkBuild(LlamaBuild):
    kind = "ik"
    capabilities = Capabilities(
        takes_flags=True,
        serves_modelfiles=False,
        can_share_context=False,
        is_mainline=False,
        backend_id="ik-llama-cpp-managed",
        adapter_version="ik-llama-cpp-adapter-v1",
        max_profile_slots=256,
        flash_attention_can_lose=False,
        has_q8_attention=True,
        draft_fields=("speculative.n_max", "speculative.p_min"),
    )

    def _probe(self) -> Probed:
        try:
            known = flags.parse_usage(self._run("--help"))
        except EngineFailure as error:
            raise BadInput(f"{error} --engine takes a llama-server program.") from error
        if "--api-key-file" not in known:
            raise BadInput(f"{self.program} has no --api-key-file, and never runs without a key.")
        no_model = self._run(_NO_LOG_FILE, "--model", os.devnull, "--host", LOOPBACK, "--port", "0")
        return Probed(flags=known, cpu_features=log.cpu_features(no_model), log_flags=())

    def flag_takes_list(self, flag: str) -> bool:
        return flag != "--spec-type" and super().flag_takes_list(flag)

    def arguments(self, launch: Launch) -> list[str]:
        """Add the flags that make it behave as llama.cpp does by default."""
        arguments = [*super().arguments(launch), _NO_LOG_FILE]
        arguments += [] if "--jinja" in arguments else ["--jinja"]
        # With context shifting, an overlong prompt would be cut without a word.
        if not {"--context-shift", "--no-context-shift"} & set(arguments):
            arguments.append("--no-context-shift")
        if "--model-draft" in launch.options and not {"-draft", "--draft-params"} & set(arguments):
            # A draft model inherits neither the threads nor the repacking.
            inherited = [
                f"{flag} {launch.options[flag] or ''}".strip()
                for flag in ("--threads", "--threads-batch", REPACK)
                if flag in launch.options
            ]
            arguments += ["--draft-params", " ".join(inherited)] if inherited else []
        return arguments

    @contextlib.contextmanager
    def _started(
        self, launch: Launch, port: int, key: str, on_line: Callable[[str], None]
    ) -> Iterator[Child]:
        # It reads no key from the environment, and other users can read a command line.
        with tempfile.TemporaryDirectory(prefix="inferenceos-") as private_folder:
            (key_file := Path(private_folder, "key")).write_text(key)
            command = [*self._command(launch, port), "--api-key-file", str(key_file)]
            command += ["--metrics"] if launch.scratch else []  # `IkSlots` reads them.
            with supervised(command, launch_environment(launch), on_line) as child:
                yield child

    def _server_class(self) -> "type[IkServer]":
        from inferenceos.engines.ik.server import IkServer

        return IkServer
