"""The engines on this machine: ours in the cache, and the user's own."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.engines.llamacpp.build import LlamaBuild, program_in
from inferenceos.engines.ollama.build import OllamaBuild
from inferenceos.engines.origin import bind_origin
from inferenceos.engines.protocol import Build
from inferenceos.errors import BadInput, InferenceOSError
from inferenceos.machine import Machine
from inferenceos.models import Model
from inferenceos.settings import Settings

_ADAPTERS: dict[str, Callable[[str, Path, Path], Build]] = {
    "llama-server": LlamaBuild,
    "ollama": OllamaBuild,
}
"""By the name of the program."""
# On an instruction set that the engine lacks, its kernels fall back to far slower ones. The
# wider sets after these add much less.
_ESSENTIAL_FEATURES = ("AVX", "AVX2", "FMA", "F16C", "NEON", "DOTPROD")


def engines_dir(settings: Settings) -> Path:
    return settings.cache_dir / "engines"


def _program_in(folder: Path) -> Path | None:
    return next(filter(None, (program_in(folder, name) for name in _ADAPTERS)), None)


def known_programs(settings: Settings) -> dict[str, Path]:
    """By name, in order of preference: the user's own, then ours from the newest."""
    on_path = {"path": shutil.which("llama-server"), "ollama": shutil.which("ollama")}
    programs = {name: Path(found).absolute() for name, found in on_path.items() if found}
    folders = engines_dir(settings).glob("[!.]*")
    for folder in sorted(folders, key=lambda path: path.stat().st_mtime, reverse=True):
        if program := _program_in(folder):
            programs[folder.name] = program
    return programs


def open_build(reference: str, settings: Settings) -> Build:
    """An installed engine's name, a program, or the folder that holds one."""
    known, path = known_programs(settings), Path(reference).expanduser().absolute()
    of_its_kind = (each for each in known.values() if each.stem == reference.lower())
    program = known.get(reference) or (path if path.is_file() else _program_in(path))
    if not (program := program or next(of_its_kind, None)):
        raise BadInput(
            f"{reference!r} is neither a llama-server, an Ollama, nor an installed engine "
            f"({', '.join(known) or 'none is installed'}). See `inferenceos engine --help`."
        )
    name = next((name for name, each in known.items() if each == program), str(program))
    return _ADAPTERS.get(program.stem.lower(), LlamaBuild)(name, program, settings.cache_dir)


def known_builds(settings: Settings, dialogue: Dialogue, stem: str | None = None) -> list[Build]:
    builds = []
    for name, program in known_programs(settings).items():
        try:
            builds += [open_build(name, settings)] if stem in (None, program.stem) else []
        except InferenceOSError as error:
            dialogue.say(f"Passing over the engine {name}. {error}")
    return distinct(builds)


def engines_for(settings: Settings, dialogue: Dialogue) -> list[Build]:
    """Those named by --engine, else all that are here."""
    named = [open_build(reference, settings) for reference in settings.engine]
    return distinct(named) or known_builds(settings, dialogue)


def usable_builds(
    settings: Settings, machine: Machine, dialogue: Dialogue, last_used: str | None = None
) -> list[Build]:
    """Those named by --engine, else each llama-server here, else one installed now."""
    if settings.engine:
        return engines_for(settings, dialogue)
    builds = known_builds(settings, dialogue, "llama-server")
    if last_used:
        with contextlib.suppress(BadInput):
            builds = distinct([open_build(last_used, settings), *builds])
    return builds or [install_engine(settings, machine, dialogue)]


def with_native_engine(
    builds: Sequence[Build], model: Model, settings: Settings, dialogue: Dialogue
) -> list[Build]:
    """An Ollama model starts from Ollama, and others join only if they would serve the same."""
    if not model.manifest:
        return list(builds)
    found = [] if settings.engine else known_builds(settings, dialogue, "ollama")[:1]
    first, *others = sorted(
        distinct([*found, *builds]), key=lambda b: not isinstance(b, OllamaBuild)
    )
    if not isinstance(first, OllamaBuild):
        return list(builds)
    objections = {build: build.objection_to(model) for build in others}
    for build, objection in objections.items():
        if objection:
            dialogue.say(f"Passing over the engine {build.name}: {objection}.")
    return [first, *(build for build in others if not objections[build])]


def distinct(builds: Sequence[Build]) -> list[Build]:
    first_of_each: dict[str, Build] = {}
    for build in builds:
        first_of_each.setdefault(build.digest, build)
    return list(first_of_each.values())


def install_engine(
    settings: Settings, machine: Machine, dialogue: Dialogue, conda_version: str | None = None
) -> Build:
    from inferenceos.engines.conda import install_from_conda
    from inferenceos.engines.llamacpp.release import install_release

    folder, url = engines_dir(settings), settings.release_url
    name = None if conda_version else install_release(url, machine, folder, dialogue)
    name = name or install_from_conda("llama.cpp", "conda", conda_version, folder, dialogue)
    return _installed(name, settings)


def install_ollama(settings: Settings, dialogue: Dialogue, version: str | None = None) -> Build:
    from inferenceos.engines.conda import install_from_conda

    name = install_from_conda("ollama", "ollama", version, engines_dir(settings), dialogue)
    return _installed(name, settings)


def build_engine(settings: Settings, dialogue: Dialogue, source: Path | None = None) -> Build:
    from inferenceos.engines.llamacpp.compile import compile_engine

    return _installed(compile_engine(source, engines_dir(settings), dialogue), settings)


def _installed(name: str, settings: Settings) -> Build:
    bind_origin(engines_dir(settings) / name, build := open_build(name, settings))
    return build


def remove_engine(name: str, settings: Settings) -> None:
    """Only one that we installed."""
    ours = {folder.name: folder for folder in engines_dir(settings).glob("[!.]*")}
    if name not in ours:
        raise BadInput(
            f"InferenceOS installed no {name!r}. It installed: {', '.join(ours) or 'none'}."
        )
    # Out of sight first, so that half an engine is never found.
    with tempfile.TemporaryDirectory(prefix=".", dir=engines_dir(settings)) as bin_:
        ours[name].rename(Path(bin_, name))


def missing_features(build: Build, machine: Machine) -> list[str]:
    if build.cpu_features is None:
        return []
    missing = [name for name in machine.cpu_features if name not in build.cpu_features]
    return missing if set(missing) & set(_ESSENTIAL_FEATURES) else []
