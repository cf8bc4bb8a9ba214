"""The engines on this machine: ours in the cache, and the user's own."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.engines.llamacpp.build import LlamaBuild, program_in
from inferenceos.engines.protocol import Build
from inferenceos.errors import BadInput, InferenceOSError
from inferenceos.machine import Machine
from inferenceos.settings import Settings

# On an instruction set that the engine lacks, its kernels fall back to far slower ones. The
# wider sets after these add much less.
_ESSENTIAL_FEATURES = ("AVX", "AVX2", "FMA", "F16C", "NEON", "DOTPROD")


def engines_dir(settings: Settings) -> Path:
    return settings.cache_dir / "engines"


def known_programs(settings: Settings) -> dict[str, Path]:
    """By name, in order of preference: the user's own, then ours from the newest."""
    programs = {}
    if on_path := shutil.which("llama-server"):
        programs["path"] = Path(on_path).absolute()
    folders = engines_dir(settings).glob("[!.]*")
    for folder in sorted(folders, key=lambda path: path.stat().st_mtime, reverse=True):
        if program := program_in(folder):
            programs[folder.name] = program
    return programs


def open_build(reference: str, settings: Settings) -> Build:
    """An installed engine's name, a program, or the folder that holds one."""
    known, path = known_programs(settings), Path(reference).expanduser().absolute()
    program = known.get(reference) or (path if path.is_file() else program_in(path))
    if program is None:
        raise BadInput(
            f"{reference!r} is neither a llama-server program nor an installed engine "
            f"({', '.join(known) or 'none is installed'}). See `inferenceos engine list`."
        )
    name = next((name for name, each in known.items() if each == program), str(program))
    return LlamaBuild(name, program, settings.cache_dir)


def known_builds(settings: Settings, dialogue: Dialogue) -> list[Build]:
    builds = []
    for name in known_programs(settings):
        try:
            builds.append(open_build(name, settings))
        except InferenceOSError as error:
            dialogue.say(f"Passing over the engine {name}. {error}")
    return distinct(builds)


def usable_builds(
    settings: Settings, machine: Machine, dialogue: Dialogue, last_used: str | None = None
) -> list[Build]:
    """Those named by --engine, else all that are here, else one installed now."""
    if settings.engine:
        return distinct([open_build(reference, settings) for reference in settings.engine])
    builds = known_builds(settings, dialogue)
    if last_used:
        with contextlib.suppress(BadInput):
            builds = distinct([open_build(last_used, settings), *builds])
    return builds or [install_engine(settings, machine, dialogue)]


def distinct(builds: Sequence[Build]) -> list[Build]:
    first_of_each: dict[str, Build] = {}
    for build in builds:
        first_of_each.setdefault(build.digest, build)
    return list(first_of_each.values())


def install_engine(
    settings: Settings, machine: Machine, dialogue: Dialogue, conda_version: str | None = None
) -> Build:
    from inferenceos.engines.llamacpp.conda import install_from_conda
    from inferenceos.engines.llamacpp.release import install_release

    folder = engines_dir(settings)
    name = (
        None if conda_version else install_release(settings.release_url, machine, folder, dialogue)
    )
    return open_build(name or install_from_conda(conda_version, folder, dialogue), settings)


def build_engine(settings: Settings, dialogue: Dialogue, source: Path | None = None) -> Build:
    from inferenceos.engines.llamacpp.compile import compile_engine

    return open_build(compile_engine(source, engines_dir(settings), dialogue), settings)


def missing_features(build: Build, machine: Machine) -> list[str]:
    if build.cpu_features is None:
        return []
    missing = [name for name in machine.cpu_features if name not in build.cpu_features]
    return missing if set(missing) & set(_ESSENTIAL_FEATURES) else []
