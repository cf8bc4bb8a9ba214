"""Finds, installs and removes engines. Ours are in the cache; the user's may be anywhere."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from inferenceos.dialogue import Dialogue
from inferenceos.engines.ik.build import IkBuild, is_ik
from inferenceos.engines.llamacpp.build import LlamaBuild, program_in
from inferenceos.engines.ollama.build import OllamaBuild
from inferenceos.engines.origin import bind_origin
from inferenceos.engines.protocol import Build, Capabilities
from inferenceos.errors import BadInput, InferenceOSError
from inferenceos.machine import Machine
from inferenceos.models import Model
from inferenceos.options import Sources


class Adapter(Protocol):
    """A class that implements `Build`."""

    capabilities: Capabilities

    def __call__(self, name: str, program: Path, cache: Path) -> Build: ...


ADAPTERS: dict[str, Adapter] = {
    "llama-server": LlamaBuild,
    "ollama": OllamaBuild,
}
"""Each engine's adapter, by the name of its program."""

# A build without one of these instruction sets falls back to far slower kernels. Wider sets, such
# as AVX-512, add much less.
_ESSENTIAL_FEATURES = ("AVX", "AVX2", "FMA", "F16C", "NEON", "DOTPROD")


def engines_dir(cache: Path) -> Path:
    return cache / "engines"


def _adapter_for(program: Path) -> Adapter:
    """Choose an adapter by the program's name and, for llama.cpp's fork, by its contents.

    People rename and wrap llama-server, so an unknown name gets that adapter, which probes it.
    """
    adapter = ADAPTERS.get(program.stem.lower(), LlamaBuild)
    return IkBuild if adapter is LlamaBuild and is_ik(program) else adapter


def looks_like_engine(program: Path) -> bool:
    """Return whether the program's name suggests an engine, so that it is safe to probe."""
    return "llama" in program.name or program.stem.lower() in ADAPTERS


def _program_in(folder: Path) -> Path | None:
    return next(filter(None, (program_in(folder, name) for name in ADAPTERS)), None)


def known_programs(cache: Path) -> dict[str, Path]:
    """Return the engines by name in order of preference.

    Those on PATH come first, then ours from the newest. Our ik_llama.cpp comes last, because it
    may replace the user's engine only by winning a tune.
    """
    # The llama-server on PATH is named "path", and any other engine there by its program.
    on_path = {"path" if name == "llama-server" else name: shutil.which(name) for name in ADAPTERS}
    programs = {name: Path(found).absolute() for name, found in on_path.items() if found}
    folders = engines_dir(cache).glob("[!.]*")
    for folder in sorted(folders, key=lambda path: (path.name == "ik", -path.stat().st_mtime)):
        if program := _program_in(folder):
            programs[folder.name] = program
    return programs


def open_build(reference: str, cache: Path) -> Build:
    """Open an engine, given its installed name, its program, or the folder that holds it."""
    known, path = known_programs(cache), Path(reference).expanduser().absolute()
    of_its_kind = (each for each in known.values() if each.stem == reference.lower())
    program = known.get(reference) or (path if path.is_file() else _program_in(path))
    if not (program := program or next(of_its_kind, None)):
        raise BadInput(
            f"{reference!r} is neither an engine's program ({', '.join(ADAPTERS)}) nor an "
            f"installed engine ({', '.join(known) or 'none is installed'}). "
            "See `inferenceos engine --help`."
        )
    name = next((name for name, each in known.items() if each == program), str(program))
    return _adapter_for(program)(name, program, cache)


def known_builds(cache: Path, dialogue: Dialogue, takes_flags: bool | None = None) -> list[Build]:
    """Return every working engine. If `takes_flags` is given, filter by that capability."""
    builds = []
    for name, program in known_programs(cache).items():
        if takes_flags in (None, _adapter_for(program).capabilities.takes_flags):
            try:
                builds.append(open_build(name, cache))
            except InferenceOSError as error:
                dialogue.say(f"Skipping the engine {name}. {error}")
    return distinct(builds)


def named_or_all_builds(names: Sequence[str], cache: Path, dialogue: Dialogue) -> list[Build]:
    return distinct([open_build(name, cache) for name in names]) or known_builds(cache, dialogue)


def modelfile_builds(cache: Path) -> list[Build]:
    """Return the engines that can serve an Ollama model with its Modelfile."""
    programs = known_programs(cache).items()
    names = (n for n, program in programs if _adapter_for(program).capabilities.serves_modelfiles)
    return [open_build(name, cache) for name in names]


def modelfile_build(builds: Sequence[Build], cache: Path) -> Build:
    """Return an engine that reads Modelfiles, preferably one of `builds`.

    If none is installed, return a placeholder that can write settings but cannot run.
    """
    given = (build for build in builds if build.capabilities.serves_modelfiles)
    placeholder = OllamaBuild("ollama", Path("ollama"), cache)
    return next(given, None) or next(iter(modelfile_builds(cache)), placeholder)


def distinct(builds: Sequence[Build]) -> list[Build]:
    first_of_each: dict[str, Build] = {}
    for build in builds:
        first_of_each.setdefault(build.digest, build)
    return list(first_of_each.values())


def install_engine(
    sources: Sources, machine: Machine, dialogue: Dialogue, conda_version: str | None = None
) -> Build:
    from inferenceos.engines.conda import install_from_conda
    from inferenceos.engines.llamacpp.release import install_release

    folder, url = engines_dir(sources.cache_dir), sources.release_url
    name = None if conda_version else install_release(url, machine, folder, dialogue)
    name = name or install_from_conda("llama.cpp", "conda", conda_version, folder, dialogue)
    return _installed(name, sources.cache_dir)


def install_ollama(cache: Path, dialogue: Dialogue, version: str | None = None) -> Build:
    from inferenceos.engines.conda import install_from_conda

    name = install_from_conda("ollama", "ollama", version, engines_dir(cache), dialogue)
    return _installed(name, cache)


def build_engine(
    cache: Path, dialogue: Dialogue, source: Path | None = None, ik: bool = False
) -> Build:
    from inferenceos.engines.compile import compile_engine
    from inferenceos.engines.ik.source import RECIPE as IK
    from inferenceos.engines.llamacpp.source import RECIPE as LLAMA_CPP

    name = compile_engine(IK if ik else LLAMA_CPP, source, engines_dir(cache), dialogue)
    return _installed(name, cache)


def ik_may_be_faster(builds: Sequence[Build], model: Model, machine: Machine) -> bool:
    """Return whether ik_llama.cpp is missing, and predicted to be faster for this model."""
    from inferenceos.engines.ik.source import is_predicted_to_pay

    is_missing = not any(isinstance(build, IkBuild) for build in builds)
    return is_missing and is_predicted_to_pay(model, machine)


def _installed(name: str, cache: Path) -> Build:
    bind_origin(engines_dir(cache) / name, build := open_build(name, cache))
    return build


def remove_engine(name: str, cache: Path) -> None:
    """Remove an engine that InferenceOS installed. Any other name is refused."""
    ours = {folder.name: folder for folder in engines_dir(cache).glob("[!.]*")}
    if name not in ours:
        raise BadInput(
            f"InferenceOS installed no {name!r}. It installed: {', '.join(ours) or 'none'}."
        )
    # Move it to a hidden folder first, so that a half-deleted engine is never listed.
    with tempfile.TemporaryDirectory(prefix=".", dir=engines_dir(cache)) as trash:
        ours[name].rename(Path(trash, name))


def missing_features(build: Build, machine: Machine) -> list[str]:
    """List the CPU's instruction sets that the build lacks, if any of them is essential."""
    if build.cpu_features is None:
        return []
    missing = [name for name in machine.cpu_features if name not in build.cpu_features]
    return missing if set(missing) & set(_ESSENTIAL_FEATURES) else []
