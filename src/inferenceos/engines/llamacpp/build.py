"""One llama-server build. Its flags and CPU features are found by running it."""

import contextlib
import mmap
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from inferenceos.atomic import write_text
from inferenceos.digests import files_digest, text_digest
from inferenceos.engines.llamacpp import flags, log
from inferenceos.engines.llamacpp.flags import Flag
from inferenceos.engines.process import LOOPBACK, Child, free_port, output_of, supervised
from inferenceos.engines.protocol import Capabilities, Launch, ParsedFlags, Server
from inferenceos.engines.records import Chat, Device, Estimate
from inferenceos.errors import BadInput, EngineFailure, RetryableLoadFailure, Unsupported
from inferenceos.machine import host
from inferenceos.models import Model
from inferenceos.models.library import ollama_layers
from inferenceos.options import Timeouts
from inferenceos.record import Record
from inferenceos.units import MIB

if TYPE_CHECKING:
    from inferenceos.engines.llamacpp.server import LlamaServer

_SHARED_LIBRARY = re.compile(r"(lib)?(ggml|llama|mtmd).*\.(so[.\d]*|dylib|dll)")
_DEVICE = re.compile(r"^ +(\S+): (.+) \((\d+) MiB, (\d+) MiB free\)", re.MULTILINE)
_ESTIMATE_SECONDS = 60
_SLOT_SAVE_PATH = "--slot-save-path"
_VERBOSE_LOG_FLAGS, _VERBOSITY_HINT = ("-lv", "4"), "adjust with the `-lv N`"
_PROBE_VERSION = 2  # Earlier probes could miss the hint, and their results must not be reused.
# These forks accept llama-server's main flags, but log and behave differently. Each is recognised
# by a string in its --help.
_FORKS = {
    "a script that starts ik_llama.cpp (name the program itself)": "--run-time-repack",
    "llamafile": "llamafile",
    "KoboldCpp": "koboldcpp",
}


def program_in(folder: Path, name: str = "llama-server") -> Path | None:
    places = (".", "bin", host.conda_programs, "build/bin")
    paths = (folder / place / f"{name}{host.program_suffix}" for place in places)
    return next((path for path in paths if path.is_file()), None)


def holds_string(program: Path, text: str, whole: bool = True) -> bool:
    """Return whether the text is a C string in a program or library, or else is part of one."""
    with program.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(text.encode() + b"\0" * whole) >= 0


def _option_variables() -> list[str]:
    """List the environment variables that llama-server would read as flags."""
    prefixes = ("LLAMA_ARG_", "LLAMA_LOG_", "LLAMA_API_KEY")
    return sorted(name for name in os.environ if name.upper().startswith(prefixes))


def clean_environment() -> dict[str, str]:
    inherited = _option_variables()
    return {name: value for name, value in os.environ.items() if name not in inherited}


def launch_environment(launch: Launch | None, key: str | None = None) -> dict[str, str]:
    # The key goes in the environment, because other users can read a command line.
    variables = {
        **clean_environment(),
        **(launch.environment if launch else {}),
        "LLAMA_API_KEY": key,
    }
    return {name: value for name, value in variables.items() if value is not None}


class Probed(Record):
    flags: dict[str, Flag]
    cpu_features: tuple[str, ...] | None
    log_flags: tuple[str, ...]


class LlamaBuild:
    kind = "llamacpp"
    capabilities = Capabilities(
        takes_flags=True,
        serves_modelfiles=False,
        can_share_context=True,
        is_mainline=True,
        backend_id="llama-cpp-managed",
        adapter_version="llama-cpp-adapter-v1",
        max_profile_slots=256,
        key_variable="LLAMA_API_KEY",
        reads_presets=True,
    )

    def __init__(self, name: str, program: Path, cache: Path) -> None:
        self.name = name
        self.program = str(program)
        self._files = _program_files(program.resolve())
        self.digest = files_digest(self._files, cache)
        self._probed = self._probe_once(
            cache / "probes" / text_digest(self.digest, host.cpu_name(), _PROBE_VERSION)
        )
        self.cpu_features = self._probed.cpu_features

    def _probe_once(self, cache_file: Path) -> Probed:
        with contextlib.suppress(OSError, ValueError):
            return Probed.model_validate_json(cache_file.read_bytes())
        probed = self._probe()
        with self._files[0].open("rb") as file:
            # Do not cache a wrapper script's result: the program that it starts can change.
            if file.read(2) != b"#!":
                write_text(cache_file, probed.model_dump_json())
        return probed

    def _probe(self) -> Probed:
        try:
            usage = self._run("--help")
        except EngineFailure as error:
            raise BadInput(f"{error} --engine takes a llama-server program.") from error
        if fork := next((name for name, mark in _FORKS.items() if mark in usage), None):
            raise BadInput(f"{self.program} is {fork}, which InferenceOS cannot run.")
        known = flags.parse_usage(usage)
        if not {"--model", "--ctx-size", "--port", "--api-key"} <= known.keys():
            raise BadInput(
                f"{self.program} is not an engine that InferenceOS knows: it is neither Ollama nor "
                f"a working llama-server. It said: {log.cause_of_failure(usage) or 'nothing'}"
            )
        # A build logs its CPU features before it opens the model, so no real model is needed. Newer
        # builds log them, and the details of a load, only at verbosity 4, and print a hint about
        # -lv. In older builds, verbosity 4 floods the log.
        no_model = ("--model", os.devnull, "--host", LOOPBACK, "--port", "0")
        plain = self._run(*no_model)
        # On a busy machine it can exit before its log is written, so its files are searched too.
        has_hint = _VERBOSITY_HINT in plain or any(
            holds_string(path, _VERBOSITY_HINT, whole=False) for path in self._files
        )
        log_flags = _VERBOSE_LOG_FLAGS if has_hint else ()
        features = log.cpu_features(plain) or log.cpu_features(self._run(*no_model, *log_flags))
        return Probed(flags=known, cpu_features=features, log_flags=log_flags)

    def _run(self, *arguments: str) -> str:
        return output_of([self.program, *arguments], clean_environment())

    def flag(self, *spellings: str) -> str:
        for spelling in spellings:
            if spelling in self._probed.flags:
                return spelling
        raise Unsupported(f"this build has no {spellings[0]}")

    def has_flag(self, flag: str) -> bool:
        return flag in self._probed.flags

    def flag_accepts(self, flag: str, value: str) -> bool:
        return self.has_flag(flag) and value in self._probed.flags[flag].help

    def flag_takes_list(self, flag: str) -> bool:
        # A build that takes only one value lists the choices as [a|b].
        known = self._probed.flags.get(flag)
        return flag in flags.LIST_FLAGS and not (known and known.help.startswith("["))

    def split_flags(self, arguments: Sequence[str]) -> list[tuple[str, ...]]:
        return list(flags.split_flags(arguments, self._probed.flags, self.name))

    def parse_flags(self, arguments: Sequence[str]) -> ParsedFlags:
        return flags.parse_flags(arguments, self._probed.flags, self.name)

    def unknown_flag(self, arguments: Sequence[str]) -> str | None:
        return flags.unknown_flag(arguments, self._probed.flags)

    def override_flags(self, saved: Sequence[str], given: Sequence[str]) -> tuple[str, ...]:
        return flags.override_flags(saved, given, self._probed.flags, self.name)

    def without_server_flags(self, arguments: Sequence[str]) -> list[str]:
        return flags.without_server_flags(arguments, self._probed.flags)

    @property
    def users_variables(self) -> Mapping[str, str]:
        return {}

    def ignored_variables(self) -> list[str]:
        return _option_variables()

    def context_for(self, model: Model) -> int | None:
        return None

    def reads_variable(self, name: str) -> bool:
        return any(holds_string(path, name) for path in self._files)

    def why_cannot_serve(self, model: Model) -> str | None:
        """Name any part of an Ollama model that would be lost.

        llama-server uses only the GGUF file and the chat template inside it.
        """
        template = str(model.metadata.get("tokenizer.chat_template", ""))
        for kind, blob in ollama_layers(Path(model.manifest)) if model.manifest else ():
            custom_system = kind == "system" and blob.read_text("utf-8").strip() not in template
            if custom_system or kind in ("adapter", "projector", "messages"):
                return (
                    f"it would lack the {kind.replace('system', 'system prompt')} of the Modelfile"
                )
            if kind == "template" and not template:
                return "the weights have no chat template of their own"
        return None

    def devices(self, launch: Launch | None = None) -> list[Device]:
        if not self.has_flag("--list-devices"):
            return []
        given = list(launch.flags) if launch else []
        workers = given[given.index("--rpc") :][:2] if "--rpc" in given else []
        listing = output_of([self.program, *workers, "--list-devices"], launch_environment(launch))
        return [
            Device(id=id_, name=name, free_bytes=int(free) * MIB)
            for id_, name, total, free in _DEVICE.findall(listing)
            if int(total)  # BLAS is listed too, with no memory.
        ]

    def estimate(self, launch: Launch) -> Estimate | None:
        """Start the server, and stop it as soon as it has logged its memory estimate.

        The estimate comes before the weights are loaded, and includes any draft model or projector.
        """
        if not self.has_flag("--fit-target"):
            return None
        logged = threading.Event()

        def on_line(line: str) -> None:
            if "projected to use" in line:
                logged.set()

        command = [*self._command(launch, port=0), "--fit", "on"]
        with supervised(
            command, launch_environment(launch, secrets.token_urlsafe(32)), on_line
        ) as child:
            deadline = time.monotonic() + _ESTIMATE_SECONDS
            while not logged.wait(0.02) and child.wait(0) is None and time.monotonic() < deadline:
                pass
            return log.parse_estimate(child.output)

    def arguments(self, launch: Launch) -> list[str]:
        # Given a slot count, the engine divides the context among the slots unless told to share.
        shared = flags.SHARED_CONTEXT_FLAGS & set(launch.flags)
        slots = 1 if shared else int(launch.options.get("--parallel") or 1)
        arguments = ["--model", str(launch.model.path)]
        # With a context of 0, the engine chooses.
        arguments += ["--ctx-size", str(launch.context * slots)] if launch.context else []
        # The user's flags come first: their --rpc adds devices that our flags may name, and the
        # first matching --override-tensor pattern wins.
        arguments += launch.flags
        for flag, value in launch.options.items():
            arguments += [flag] if value is None else [flag, value]
        return arguments

    def _command(self, launch: Launch, port: int) -> list[str]:
        address = ("--host", LOOPBACK, "--port", str(port))
        save_path = [_SLOT_SAVE_PATH, str(launch.scratch)] if launch.scratch else []
        return [
            self.program,
            *self.arguments(launch),
            *save_path,
            *self._probed.log_flags,
            *address,
        ]

    def time_operations(
        self, launch: Launch, timeouts: Timeouts, request: Chat
    ) -> dict[str, float]:
        lines: list[str] = []
        timed = replace(launch, environment={**launch.environment, "GGML_VK_PERF_LOGGER": "1"})
        with self.serve(timed, timeouts, on_line=lines.append) as server:
            lines.clear()  # Discard the timings of the warm-up run during the load.
            server.chat(request, timeouts.stall_seconds)
        if not (seconds := log.operation_seconds(lines)):
            raise Unsupported("only a model on a Vulkan device has its operations timed")
        return seconds

    @contextlib.contextmanager
    def serve(
        self, launch: Launch, timeouts: Timeouts, on_line: Callable[[str], None] = lambda _: None
    ) -> Iterator[Server]:
        if _SLOT_SAVE_PATH in launch.flags or not self.has_flag(_SLOT_SAVE_PATH):
            launch = replace(launch, scratch=None)  # No prompt is saved in the user's own folder.
        with contextlib.ExitStack() as stack:
            try:
                server = stack.enter_context(self._serve_once(launch, timeouts, on_line))
            except RetryableLoadFailure:
                # Now and then a busy machine loses the load's log, or gives away the chosen port.
                server = stack.enter_context(self._serve_once(launch, timeouts, on_line))
            yield server

    @contextlib.contextmanager
    def _serve_once(
        self, launch: Launch, timeouts: Timeouts, on_line: Callable[[str], None]
    ) -> Iterator[Server]:
        port, key = free_port(), secrets.token_urlsafe(32)
        with self._started(launch, port, key, on_line) as child:
            server = self._server_class()(child, port, key, timeouts, launch.scratch)
            with contextlib.closing(server):
                server.wait_until_ready()
                yield server

    def _started(
        self, launch: Launch, port: int, key: str, on_line: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[Child]:
        return supervised(self._command(launch, port), launch_environment(launch, key), on_line)

    def _server_class(self) -> "type[LlamaServer]":
        # The HTTP library is slow to import, so it is imported while the engine loads.
        from inferenceos.engines.llamacpp.server import LlamaServer

        return LlamaServer


def _program_files(program: Path) -> list[Path]:
    """List the program and its libraries, which identify a build.

    The version number cannot, because many builds report themselves as build 1.
    """
    folders = (program.parent, program.parent.parent / "lib")
    paths = (path for folder in folders for path in folder.glob("*"))
    libraries = {p.resolve() for p in paths if _SHARED_LIBRARY.fullmatch(p.name) and p.is_file()}
    return [program, *sorted(libraries)]
